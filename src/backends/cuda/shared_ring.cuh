#pragma once

#include "backends/cuda/primitives.cuh"

namespace quern::cuda {

// Equal pieces that are copied into shared memory, and that several warps read, in order.
template <int kSlots>
struct SharedRing {
  Barrier filled[kSlots], drained[kSlots];

  __device__ void initialize(int warps, int copiers = 1) const {
    for (int i = 0; i < kSlots; ++i) filled[i].init(copiers), drained[i].init(warps * kWarpSize);
  }

  // Waits until the piece's slot is free, and gives the barrier for the copies that fill it.
  __device__ const Barrier& reserve(uint32_t piece, uint32_t bytes) const {
    if (piece >= kSlots) drained[piece % kSlots].wait((piece / kSlots + 1) % 2);
    filled[piece % kSlots].arrive_and_expect_tx(bytes);
    return filled[piece % kSlots];
  }

  // Gives the slot.
  __device__ uint32_t acquire(uint32_t piece) const {
    filled[piece % kSlots].wait(piece / kSlots % 2);
    return piece % kSlots;
  }

  // Every lane arrives for itself, since racecheck doesn't see one lane vouch for its warp.
  __device__ void release(uint32_t piece) const { drained[piece % kSlots].arrive(); }
};

}  // namespace quern::cuda
