// Rows are cut into parts, and a team of threads takes each: a few lanes for a short row, and up to a block.
// A team is blockDim.x threads, and a block has blockDim.y teams.
#pragma once

#include <bit>

#include "backends/cuda/primitives.cuh"
#include "backends/cuda/rows/cluster.cuh"
#include "backends/cuda/rows/shares.cuh"

namespace quern::cuda {

constexpr int kMaxTeamThreads = 512;
constexpr int kMaxTeamsBlocks = 8;  // the largest cluster that all Hopper GPUs take

// The fewest threads that hold this many columns at once, up to `most`.
inline int team_threads(int64_t columns, int most = kMaxTeamThreads) {
  const auto threads = static_cast<unsigned>(std::min<int64_t>(divide_up(columns, kShareLength), most));
  return static_cast<int>(threads < kWarpSize ? std::bit_ceil(threads) : round_up(threads, kWarpSize));
}

// Whether rows of all these tensors are whole, aligned runs.
template <class... Tensors>
bool are_packed(const Tensors&... tensors) {
  return ((tensors.shape[3] % kRunLength == 0 && has_aligned_runs(tensors, kRunLength)) && ...);
}

// A thread's place in its team's part of a row.
struct Part {
  int64_t row, index;
  int64_t begin, end;  // the same if the team has no row
  int64_t first;       // the column at which the thread's first share starts
};

class RowParts {
 public:
  // A part is as many columns as the team holds at once, unless `part_columns` says more.
  RowParts(int64_t rows, int64_t columns, int threads, bool has_runs, int64_t part_columns = 0)
      : rows_(rows),
        columns_(columns),
        part_columns_(part_columns > 0 ? part_columns : int64_t{threads} * kShareLength),
        parts_((columns + part_columns_ - 1) / part_columns_),
        divisor_(parts_),
        threads_(threads),
        has_runs_(has_runs) {}

  [[nodiscard]] QUERN_PORTABLE int64_t parts() const { return parts_; }
  [[nodiscard]] QUERN_PORTABLE int64_t columns() const { return columns_; }
  [[nodiscard]] QUERN_PORTABLE int64_t part_columns() const { return part_columns_; }
  [[nodiscard]] QUERN_PORTABLE bool has_runs() const { return has_runs_; }
  [[nodiscard]] dim3 block(int most_threads = 256) const {
    return dim3(threads_, std::max(most_threads / threads_, 1));
  }
  [[nodiscard]] dim3 grid(dim3 block) const { return blocks_for(rows_ * parts_, static_cast<int>(block.y)); }

  [[nodiscard]] Operand operand(const ConstTensor& tensor) const {
    const int64_t stride = tensor.strides[3];
    if (!has_runs_) return Operand::spread(tensor.data, tensor.type, threads_ * stride);
    return Operand::in_runs(tensor.data, tensor.type, are_packed(tensor), stride, kRunLength * threads_ * stride);
  }

  [[nodiscard]] __device__ Part part() const {
    int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
    const int64_t index = parts_ > 1 ? divisor_.take_remainder(row) : 0;
    const int64_t begin = index * part_columns_;
    const bool exists = row < rows_;
    return {exists ? row : 0, index, begin, exists ? min(begin + part_columns_, columns_) : begin,
            begin + threadIdx.x * (has_runs_ ? kRunLength : 1)};
  }

  // Of the thread's share, when the team's shares start `left` columns before the end, and at most cover them.
  [[nodiscard]] __device__ int count(int left) const {
    if (!has_runs_) return (max(left - static_cast<int>(threadIdx.x), 0) + threads_ - 1) / threads_;
    int count = 0;
#pragma unroll
    for (int run = 0; run < kShareRuns; ++run) {
      count += kRunLength * (static_cast<int>(threadIdx.x) + run * threads_) < left ? kRunLength : 0;
    }
    return count;
  }
  // For a part that the team holds at once.
  [[nodiscard]] __device__ int count(const Part& part) const { return count(static_cast<int>(part.end - part.begin)); }
  // How many columns element i of a share is past the first.
  [[nodiscard]] __device__ int distance(int i) const {
    return i / kRunLength * kRunLength * threads_ + i % kRunLength * (has_runs_ ? 1 : threads_);
  }

 private:
  int64_t rows_, columns_, part_columns_, parts_;
  Divisor divisor_;
  int threads_;
  bool has_runs_;
};

// Folds a value over a team, and on over the blocks of a cluster, in a fixed order. All of a block's threads call it.
template <class Value>
class Team {
 public:
  __device__ explicit Team(int blocks = 1) : blocks_(blocks) {
    if (kIsHopper && blocks > 1) announce_block();
  }

  template <class Fold>
  __device__ Value fold(Value value, Value neutral, Fold fold) {
    // There are two sets, used in turn, so that one barrier is enough for each use.
    __shared__ Value of_warps[2][kMaxTeamThreads / kWarpSize], of_blocks[2][kMaxTeamsBlocks];
    const auto over_lanes = [&](unsigned lanes) {
#pragma unroll
      for (int distance = 1; distance < kWarpSize; distance *= 2) {
        if (distance >= lanes) return;
        value = fold(value, __shfl_xor_sync(kAllLanes, value, distance));
      }
    };
    over_lanes(blockDim.x);
    if (blockDim.x <= kWarpSize) return value;

    const bool is_first = folds_++ == 0;
    const int turn = folds_ % 2;
    const int warps = blockDim.x / kWarpSize;
    Value* own = of_warps[turn] + threadIdx.y * warps;
    if (lane_index() == 0) own[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    const int warp = threadIdx.x % (kMaxTeamThreads / kWarpSize);
    value = warp < warps ? own[warp] : neutral;
    over_lanes(kMaxTeamThreads / kWarpSize);
    if (!kIsHopper || blocks_ == 1) return value;

    if (is_first) wait_for_blocks();
    if (threadIdx.x < blocks_) *in_block(&of_blocks[turn][blockIdx.x % blocks_], threadIdx.x) = value;
    sync_cluster();
    const int block = threadIdx.x % kMaxTeamsBlocks;
    value = block < blocks_ ? of_blocks[turn][block] : neutral;
    over_lanes(kMaxTeamsBlocks);
    return value;
  }

 private:
  int blocks_;
  int folds_ = 0;
};

}  // namespace quern::cuda
