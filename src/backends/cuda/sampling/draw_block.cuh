// What a block's threads work out together for a draw. All sums are of integers, so their order doesn't matter.
#pragma once

#include "backends/cuda/primitives.cuh"
#include "backends/cuda/sampling/sampler.h"
#include "backends/rank.h"

namespace quern::cuda {

constexpr int kDrawThreadBits = 9;
constexpr int kDrawThreads = 1 << kDrawThreadBits;

// The bin in which a running total reaches its target.
struct Crossing {
  uint32_t bin;
  uint64_t before, within;
};

// It is in shared memory. All threads call each of these, and get the same answer.
class DrawBlock {
 public:
  __device__ static void sync() { sync_threads(kDrawThreads); }

  __device__ uint64_t highest(uint64_t key) {
    const auto over_warp = [](uint64_t own) {
      const uint32_t high = __reduce_max_sync(kAllLanes, static_cast<uint32_t>(own >> 32));
      return uint64_t{high} << 32 | __reduce_max_sync(kAllLanes, own >> 32 == high ? static_cast<uint32_t>(own) : 0);
    };
    return over_warp(gather(over_warp(key)));
  }

  __device__ uint64_t sum(uint64_t value) { return warp_total(gather(warp_total(value))); }

  // Of the ranks that the first `count` threads bring. It is 0 if there are fewer than n.
  __device__ uint32_t nth_highest(uint32_t rank, int count, int n) {
    sync();
    if (thread_index() < kMaxDrawParts) ranks_[thread_index()] = thread_index() < count ? rank : 0;
    sync();
    int as_high = 0;
    for (int i = 0; i < count && thread_index() < count; i += 4) {
      const uint4 others = *reinterpret_cast<const uint4*>(ranks_ + i);
      as_high += (others.x >= rank) + (others.y >= rank) + (others.z >= rank) + (others.w >= rank);
    }
    return highest(as_high >= n ? rank : 0);
  }

  // The highest rank that the threads with the caller's lane index bring.
  __device__ uint32_t highest_of_lane(uint32_t rank) {
    sync();
    if (thread_index() < kWarpSize) ranks_[thread_index()] = 0;
    sync();
    atomicMax(&ranks_[lane_index()], rank);
    sync();
    return ranks_[lane_index()];
  }

  // fill(add) calls add(bin, weight). The bin is kDrawThreads if the weights fall short of `target`.
  template <class Fill>
  __device__ Crossing find_crossing(uint64_t target, Fill fill) {
    bins_[thread_index()] = {0, 0};
    sync();
    if (thread_index() == 0) crossing_ = {kDrawThreads, 0, 0};
    fill([&](uint32_t bin, uint64_t weight) {
      const auto low = static_cast<uint32_t>(weight);
      const uint32_t high = (weight >> 32) + (atomicAdd(&bins_[bin].x, low) + low < low ? 1 : 0);
      if (high != 0) atomicAdd(&bins_[bin].y, high);
    });
    sync();
    const uint64_t within = uint64_t{bins_[thread_index()].y} << 32 | bins_[thread_index()].x;
    uint64_t through = within;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const uint64_t earlier = __shfl_up_sync(kAllLanes, through, distance);
      if (lane_index() >= distance) through += earlier;
    }
    const uint64_t of_warp = gather(__shfl_sync(kAllLanes, through, kWarpSize - 1));
    through += warp_total(lane_index() < thread_index() / kWarpSize ? of_warp : 0);
    if (through >= target && through - within < target) crossing_ = {thread_index(), through - within, within};
    sync();
    return crossing_;
  }

 private:
  static constexpr int kWarps = kDrawThreads / kWarpSize;

  // The total is under 2^58. The hardware adds only 32 bits at a time.
  __device__ static uint64_t warp_total(uint64_t value) {
    return (uint64_t{__reduce_add_sync(kAllLanes, static_cast<uint32_t>(value >> 26))} << 26) +
           __reduce_add_sync(kAllLanes, static_cast<uint32_t>(value) & 0x3ffffff);
  }

  // Lane i gets the value of warp i, or 0.
  __device__ uint64_t gather(uint64_t warp_value) {
    sync();
    if (lane_index() == 0) of_warps_[thread_index() / kWarpSize] = warp_value;
    sync();
    return lane_index() < kWarps ? of_warps_[lane_index()] : 0;
  }

  alignas(16) uint32_t ranks_[kMaxDrawParts];
  uint2 bins_[kDrawThreads];  // the low and the high word, since only 32-bit additions are atomic in hardware
  uint64_t of_warps_[kWarps];
  Crossing crossing_;
};

}  // namespace quern::cuda
