// A block's stream of weights in the decode kernel. One warp copies them into a ring in shared memory, in the order
// in which the workers will multiply them. It runs on across stages, so memory stays busy while the workers wait for
// their inputs.
#pragma once

#include <cuda/std/bit>

#include "backends/cuda/decode/decode_route.cuh"

namespace quern::cuda {

struct alignas(128) WeightRing {
  // A worker skips the other team's chunks. With only half the slots in use, it still can't mistake a barrier's phase.
  static constexpr uint32_t kSlots = 2 * kMostChunksInRing;

  Barrier filled[kSlots], drained[kSlots];
  uint32_t offsets[kSlots];  // into `bytes`
  Route route;

  // The ring's bytes follow it.
  __device__ std::byte* bytes() { return reinterpret_cast<std::byte*>(this + 1); }

  __device__ void initialize() const {
    for (int i = 0; i < kSlots; ++i) filled[i].init(1), drained[i].init(kTeamWarps * kWarpSize);
    route.initialize();
  }

  __device__ static void wait(const Barrier (&barriers)[kSlots], uint32_t chunk) {
    barriers[chunk % kSlots].wait(chunk / kSlots % 2);
  }

  __device__ const std::byte* acquire(uint32_t chunk) {
    wait(filled, chunk);
    return bytes() + offsets[chunk % kSlots];
  }

  __device__ void release(uint32_t chunk) const { drained[chunk % kSlots].arrive(); }

  // Carries out a block's schedule. Each lane holds one of the next 32 copies.
  template <bool kHasExperts>
  __device__ void stream(const ChunkCopy* copies) {
    const auto load = [&](uint32_t first) {
      return __ldg(reinterpret_cast<const uint4*>(copies + first + lane_index()));
    };
    uint4 held{}, next = load(0);
    uint32_t oldest = 0, first_unfilled = 0, routes = 0;
    for (uint32_t chunk = 0;; ++chunk) {
      if (chunk % kWarpSize == 0) held = next, next = load(chunk + kWarpSize);
      const auto word = [&](uint32_t value) { return __shfl_sync(kAllLanes, value, chunk); };
      const auto copy = ::cuda::std::bit_cast<ChunkCopy>(uint4{word(held.x), word(held.y), word(held.z), word(held.w)});
      if (copy.from == nullptr) return;
#pragma unroll 1
      while (chunk - first_unfilled > copy.unfilled) wait(filled, first_unfilled++);
#pragma unroll 1
      while (chunk - oldest > copy.undrained) wait(drained, oldest++);
      if (kHasExperts && (copy.route & ChunkCopy::kAwaitsRoute) != 0) route.chosen.wait(routes++ % 2);
      __syncwarp();
      const uint32_t slot = chunk % kSlots, offset = copy.offset * ChunkCopy::kUnit,
                     size = copy.size * ChunkCopy::kUnit;
      if (lane_index() == 0) offsets[slot] = offset;
      if (kHasExperts && copy.pieces > 0) {
        const int piece = min(lane_index(), copy.pieces - 1);
        const std::byte* from = copy.from + route.offsets[(copy.route & ~ChunkCopy::kAwaitsRoute) + piece];
        start_copies(copy.pieces, {bytes() + offset + piece * size, from, size}, filled[slot], Reuse::kNone);
      } else {
        start_copy({bytes() + offset, copy.from, size}, filled[slot], Reuse::kNone);
      }
    }
  }
};

}  // namespace quern::cuda
