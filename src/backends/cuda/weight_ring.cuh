// A block's stream of weights in the decode kernel. One thread copies them into a ring in shared memory, in the order
// in which the workers will multiply them. It runs on across stages, so memory stays busy while the workers wait for
// their inputs.
#pragma once

#include "backends/cuda/decode_block.cuh"

namespace quern::cuda {

struct WeightRing {
  static constexpr uint32_t kSlots = 32;
  // A worker skips the other team's chunks. With only half the slots in use, it still can't mistake a barrier's phase.
  static constexpr uint32_t kMostChunks = kSlots / 2;

  Barrier filled[kSlots], drained[kSlots];
  uint32_t offsets[kSlots];  // into `bytes`
  uint32_t starts[kSlots];   // along the stream, for the copier

  // The ring's bytes follow it.
  __device__ std::byte* bytes() { return reinterpret_cast<std::byte*>(this + 1); }

  __device__ void initialize() const {
    for (int i = 0; i < kSlots; ++i) filled[i].init(1), drained[i].init(kTeamWarps);
  }

  __device__ static void wait(const Barrier (&barriers)[kSlots], uint32_t chunk) {
    barriers[chunk % kSlots].wait(chunk / kSlots % 2);
  }

  __device__ const std::byte* acquire(uint32_t chunk) {
    wait(filled, chunk);
    return bytes() + offsets[chunk % kSlots];
  }

  __device__ void release(uint32_t chunk) const {
    __syncwarp();
    if (lane_index() == 0) drained[chunk % kSlots].arrive();
  }
};

class WeightCopier {
 public:
  __device__ WeightCopier(const DecodeArguments& arguments, WeightRing& ring) : arguments_(arguments), ring_(ring) {}

  // Block b has row tiles b, b + blocks and so on. DecodeProduct goes through them in this order.
  __device__ void copy_matrix(const PackedMatrix& matrix) {
    const int row_tiles = matrix.row_tiles, column_tiles = matrix.column_tiles,
              sweep = gridDim.x << arguments_.sweep_bits;
    for (int first_row = blockIdx.x; first_row < row_tiles; first_row += sweep) {
      for (int first_column = 0; first_column < column_tiles; first_column += arguments_.fetch_tiles) {
        const int end_column = min(column_tiles, first_column + arguments_.fetch_tiles);
        for (int row = first_row; row < min(row_tiles, first_row + sweep); row += gridDim.x) {
          const std::byte* tiles = matrix.tile(row, 0);
          const int tile_bytes = matrix.part_of(row).tile_bytes;
#pragma unroll 1
          for (int column = first_column; column < end_column; column += kTeamWarps) {
            copy_chunk(tiles + column * tile_bytes, min(kTeamWarps, end_column - column) * tile_bytes);
          }
        }
      }
    }
  }

 private:
  __device__ void copy_chunk(const std::byte* from, uint32_t bytes) {
    const uint32_t capacity = arguments_.ring_bytes;
    if (head_ + bytes > capacity) head_ = 0, lap_start_ += capacity;  // chunks don't wrap
    const uint32_t end = lap_start_ + head_ + bytes;
    while (unfilled_ != next_ && (next_ - unfilled_ == WeightRing::kMostChunks ||
                                  end - ring_.starts[unfilled_ % WeightRing::kSlots] > arguments_.knob[0])) {
      WeightRing::wait(ring_.filled, unfilled_++);
    }
    while (oldest_ != next_ && (next_ - oldest_ == WeightRing::kMostChunks ||
                                end - ring_.starts[oldest_ % WeightRing::kSlots] > capacity)) {
      WeightRing::wait(ring_.drained, oldest_++);
    }
    const uint32_t slot = next_++ % WeightRing::kSlots;
    ring_.starts[slot] = end - bytes;
    ring_.offsets[slot] = head_;
    ring_.filled[slot].arrive_and_expect_tx(bytes);
    bulk_copy(ring_.bytes() + head_, from, bytes, ring_.filled[slot], Reuse::kNone);
    head_ += bytes;
  }

  const DecodeArguments& arguments_;
  WeightRing& ring_;
  uint32_t head_ = 0, lap_start_ = 0;
  uint32_t oldest_ = 0, next_ = 0, unfilled_ = 0;
};

}  // namespace quern::cuda
