#pragma once

#include "backends/cuda/copies.cuh"

namespace quern::cuda {

// A piece's place in a ring.
struct RingPlace {
  uint32_t slot = 0, lap = 0;

  __device__ void advance(uint32_t slots) {
    if (++slot == slots) slot = 0, ++lap;
  }
};

// Equal pieces that are copied into shared memory, and that several warps read, in order. A piece is named by its
// number if all slots are in use, and otherwise by its place.
template <int kSlots>
struct SharedRing {
  Barrier filled[kSlots], drained[kSlots];

  __device__ void initialize(int warps, int arrivals = 1) const {
    for (int i = 0; i < kSlots; ++i) filled[i].init(arrivals), drained[i].init(warps * kWarpSize);
  }

  // Waits until the piece's slot is free, and gives the barrier for whatever fills it.
  __device__ const Barrier& reserve(RingPlace place) const {
    if (place.lap > 0) drained[place.slot].wait((place.lap + 1) % 2);
    return filled[place.slot];
  }

  // Gives the slot.
  __device__ uint32_t acquire(RingPlace place) const {
    filled[place.slot].wait(place.lap % 2);
    return place.slot;
  }

  // Every lane arrives for itself, since racecheck doesn't see one lane vouch for its warp.
  __device__ void release(RingPlace place) const { drained[place.slot].arrive(); }

  __device__ const Barrier& reserve(uint32_t piece) const { return reserve(place_of(piece)); }
  __device__ uint32_t acquire(uint32_t piece) const { return acquire(place_of(piece)); }
  __device__ void release(uint32_t piece) const { release(place_of(piece)); }

 private:
  __device__ static RingPlace place_of(uint32_t piece) { return {piece % kSlots, piece / kSlots}; }
};

}  // namespace quern::cuda
