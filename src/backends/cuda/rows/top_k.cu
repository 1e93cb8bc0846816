// Top-k works on keys, which are all different (rank.h). Each part of a row gives its k highest, in order. Those go
// round again as a shorter row or, for a large k, are merged in pairs.
#include "backends/cuda/rows/row_operations.h"
#include "backends/cuda/rows/row_parts.cuh"
#include "backends/rank.h"
#include "backends/row_walks.h"

namespace quern::cuda {
namespace {

constexpr int kThreads = 256;
// Sorted lists give a poor floor, so longer ones are merged.
constexpr int kMostToPickAgain = 64;
constexpr RankKey kNoKey = 0;

enum : uint8_t { kIndexes, kValues, kX, kOperands };

// Rows of keys in scratch memory. Without data, they stand for x or for the results.
struct Keys {
  RankKey* data = nullptr;
  int64_t columns = 0;
};

struct Round {
  TopKCall call;
  Walk<kOperands> rows;
  Keys from, to;

  [[nodiscard]] QUERN_PORTABLE int64_t k() const { return call.indexes.shape[3]; }

  __device__ void deliver(int64_t row, int64_t place, RankKey key) const {
    if (to.data != nullptr) {
      to.data[row * to.columns + place] = key;
      return;
    }
    const Offsets<kOperands> at = rows[row];
    store_index(call.indexes.data, call.indexes.type, at[kIndexes] + place * call.indexes.strides[3], index_of(key));
    if (call.values.data == nullptr) return;
    // A rank doesn't tell the sign of a zero.
    store_float(call.values.data, call.values.type, at[kValues] + place * call.values.strides[3],
                load_float(call.x.data, call.x.type, at[kX] + index_of(key) * call.x.strides[3]));
  }
};

struct Selection {
  Round round;
  RowParts parts;
  Operand x;

  __device__ __forceinline__ void load(const Part& part, RankKey (&keys)[kShareLength]) const {
    const int count = parts.count(part);
    if (round.from.data != nullptr) {
      const RankKey* first = round.from.data + part.row * round.from.columns + part.first;
      over_share([&](int i) { keys[i] = i < count ? first[parts.distance(i)] : kNoKey; });
      return;
    }
    Share values;
    load_share(x, round.rows[part.row][kX] + part.first * round.call.x.strides[3], count, values);
    over_share(
        [&](int i) { keys[i] = i < count ? key_of(rank_of(values[i]), part.first + parts.distance(i)) : kNoKey; });
  }

  // The part's place-th highest.
  __device__ void deliver(const Part& part, int place, RankKey key) const {
    round.deliver(part.row, part.index * min(round.k(), parts.part_columns()) + place, key);
  }
};

__device__ __forceinline__ RankKey highest_below(const RankKey (&keys)[kShareLength], RankKey limit) {
  RankKey highest = kNoKey;
  over_share([&](int i) { highest = keys[i] < limit && keys[i] > highest ? keys[i] : highest; });
  return highest;
}

__device__ __forceinline__ RankKey highest_of(const RankKey (&keys)[kShareLength]) {
  RankKey highest = keys[0];
  over_share([&](int i) { highest = max(highest, keys[i]); });
  return highest;
}

// For a small k: the team finds one after another. Its threads take turns to keep one, and deliver them together.
__global__ void __launch_bounds__(kMaxTeamThreads, 2) pick_in_turn(const __grid_constant__ Selection selection) {
  const Part part = selection.parts.part();
  RankKey keys[kShareLength];
  selection.load(part, keys);
  Team<RankKey> team;
  const int k = static_cast<int>(selection.round.k());
  RankKey own = highest_of(keys);
  for (int start = 0; start < k; start += blockDim.x) {
    RankKey kept = kNoKey;
    for (int place = start; place < min(k, start + static_cast<int>(blockDim.x)); ++place) {
      const RankKey best = team.fold(own, kNoKey, [](RankKey a, RankKey b) { return max(a, b); });
      if (place - start == threadIdx.x) kept = best;
      if (own == best && place + 1 < k) own = highest_below(keys, best);
    }
    if (kept != kNoKey) selection.deliver(part, start + threadIdx.x, kept);
  }
}

// A key that at least k of the block's reach, found from each thread's highest, or the lowest key if there is none.
__device__ RankKey find_floor(RankKey highest, int64_t k) {
  RankKey floor = kNoKey;
  for (RankKey bit = k <= blockDim.x ? RankKey{1} << 63 : 0; bit != 0; bit >>= 1) {
    const int reaching = __syncthreads_count(highest >= (floor | bit));
    if (reaching >= k) floor |= bit;
    if (reaching == k) break;
  }
  return max(floor, kNoKey + 1);
}

// A bitonic sort into falling order. The count is a power of two.
__device__ void sort_keys(RankKey* keys, int count) {
  for (int length = 2; length <= count; length *= 2) {
    for (int distance = length / 2; distance > 0; distance /= 2) {
      __syncthreads();
      for (int pair = threadIdx.x; pair < count / 2; pair += blockDim.x) {
        const int low = 2 * pair - (pair & (distance - 1));
        const RankKey a = keys[low], b = keys[low + distance];
        if ((a < b) == ((low & length) == 0)) keys[low] = b, keys[low + distance] = a;
      }
    }
  }
  __syncthreads();
}

// For any k: a block sorts the keys that might be among the highest.
__global__ void __launch_bounds__(kThreads, 4) pick_by_sorting(const __grid_constant__ Selection selection) {
  extern __shared__ RankKey candidates[];
  __shared__ int count;
  const Part part = selection.parts.part();
  RankKey keys[kShareLength];
  selection.load(part, keys);
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  const RankKey floor = find_floor(highest_of(keys), selection.round.k());
  int own = 0;
  over_share([&](int i) { own += keys[i] >= floor ? 1 : 0; });
  int place = own > 0 ? atomicAdd(&count, own) : 0;
  over_share([&](int i) {
    if (keys[i] >= floor) candidates[place++] = keys[i];
  });
  __syncthreads();
  const int padded = 1 << (32 - __clz(count - 1));
  for (int i = count + threadIdx.x; i < padded; i += blockDim.x) candidates[i] = kNoKey;
  sort_keys(candidates, padded);
  for (int i = threadIdx.x; i < min(selection.round.k(), int64_t{count}); i += blockDim.x) {
    selection.deliver(part, i, candidates[i]);
  }
}

// A row is sorted lists of `length`, but for a shorter last one. Each key finds its place in the other list of its
// pair.
__global__ void __launch_bounds__(kThreads)
    merge_lists(const __grid_constant__ Round round, const Divisor columns, const uint32_t length) {
  int64_t row = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const auto column = static_cast<uint32_t>(columns.take_remainder(row));
  if (row >= round.rows.count()) return;
  const RankKey* keys = round.from.data + row * round.from.columns;
  const RankKey key = keys[column];
  const uint32_t list = column / length;
  const int64_t other = int64_t{list ^ 1} * length;
  int64_t low = other, high = min(other + length, round.from.columns);
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (keys[middle] > key) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  const int64_t place = column % length + (low - other);
  if (place < round.k()) round.deliver(row, list / 2 * min(round.k(), 2 * int64_t{length}) + place, key);
}

// How many are left when each part keeps its k highest.
int64_t survivors(int64_t columns, int64_t part_columns, int64_t k) {
  return columns / part_columns * std::min(k, part_columns) + std::min(k, columns % part_columns);
}

bool picks_in_turn(int64_t columns, int64_t k) { return k <= (columns <= kWarpSize * kShareLength ? 16 : 4); }

RowParts parts_of(int64_t rows, int64_t columns, int64_t k, bool has_runs) {
  if (picks_in_turn(columns, k)) return {rows, columns, team_threads(columns), has_runs};
  // With more threads than k, few keys get past the floor.
  const int64_t threads = std::max(divide_up(columns, kShareLength), std::min(2 * k, columns / 2));
  return {rows, columns, static_cast<int>(std::min<int64_t>(round_up(threads, kWarpSize), kThreads)), has_runs};
}

void select(const Launch& launch, const Round& round, const RowParts& parts) {
  const Selection selection{round, parts, parts.operand(round.call.x)};
  if (picks_in_turn(parts.columns(), round.k())) {
    pick_in_turn<<<parts.grid(parts.block()), parts.block(), 0, launch.stream()>>>(selection);
  } else {
    const size_t bytes = std::bit_ceil<size_t>(std::min(parts.columns(), parts.part_columns())) * sizeof(RankKey);
    pick_by_sorting<<<parts.grid(parts.block(1)), parts.block(1), bytes, launch.stream()>>>(selection);
  }
}

}  // namespace

void CudaRows::top_k(const TopKCall& call, Stream stream) const {
  const Launch launch(call.x.device, stream);
  Round round{call, ranked_rows(call)};
  const int64_t rows = round.rows.count(), k = round.k();
  const RowParts first = parts_of(rows, call.x.shape[3], k, are_packed(call.x));
  const int64_t room = first.parts() == 1 ? 0 : rows * survivors(first.columns(), first.part_columns(), k);
  const Scratch scratch(launch, 2 * room * sizeof(RankKey));
  // Makes the last round's output the next one's input.
  const auto start_round = [&](int64_t columns, int64_t part_columns) {
    round.from = round.to;
    RankKey* free = scratch.data<RankKey>() + (round.from.data == scratch.data<RankKey>() ? room : 0);
    round.to = {columns > part_columns ? free : nullptr, survivors(columns, part_columns, k)};
  };

  start_round(first.columns(), first.part_columns());
  select(launch, round, first);
  for (int64_t length = std::min(k, first.part_columns()); round.to.data != nullptr; length = std::min(k, 2 * length)) {
    const int64_t columns = round.to.columns;
    if (k <= kMostToPickAgain) {
      const RowParts parts = parts_of(rows, columns, k, false);
      start_round(columns, parts.part_columns());
      select(launch, round, parts);
    } else {
      start_round(columns, 2 * length);
      merge_lists<<<blocks_for(rows * columns, kThreads), kThreads, 0, launch.stream()>>>(round, Divisor(columns),
                                                                                          length);
    }
  }
  check(cudaGetLastError(), "launching top-k");
}

}  // namespace quern::cuda
