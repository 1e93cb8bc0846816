// A warp's choice of one token's experts, and how their results are added.
#pragma once

#include <numbers>

#include "backends/cuda/primitives.cuh"
#include "backends/rank.h"

namespace quern::cuda {

struct Choice {
  int expert;
  float weight;
};

// Lane l has the scores of experts 4 * l to 4 * l + 3, and of those 128 further on.
using LaneScores = float4[kMaxRoutedExperts / (4 * kWarpSize)];

// load(expert) gives four scores.
template <class Load>
__device__ __forceinline__ void load_scores(Routing routing, LaneScores& scores, Load load) {
#pragma unroll
  for (int i = 0; i < std::size(scores); ++i) {
    const int expert = 4 * (i * kWarpSize + lane_index());
    scores[i] = expert < routing.experts ? load(expert) : float4{};
  }
}

// Lane k gets the k-th highest, for k below `used`, and the others get the highest with no weight. A score's low byte,
// which a relay would have cleared, gives way to its expert's number. NaN ranks highest.
__device__ __forceinline__ Choice choose_experts(Routing routing, const LaneScores& scores) {
  static_assert(kMaxRoutedExperts == 256);
  constexpr int kKeys = kMaxRoutedExperts / kWarpSize;
  uint32_t keys[kKeys];
#pragma unroll
  for (int i = 0; i < kKeys; ++i) {
    const int expert = 4 * (i / 4 * kWarpSize + lane_index()) + i % 4;
    const float score = __uint_as_float(__float_as_uint((&scores[i / 4].x)[i % 4]) & ~0xffU);
    keys[i] = expert < routing.experts ? (rank_of(score) | 0xff) - expert : 0;
  }
  uint32_t own = 0;
#pragma unroll 1
  for (int k = 0; k < routing.used; ++k) {
    uint32_t highest = 0;
#pragma unroll
    for (int i = 0; i < kKeys; ++i) highest = max(highest, keys[i]);
    highest = __reduce_max_sync(kAllLanes, highest);
#pragma unroll
    for (int i = 0; i < kKeys; ++i) keys[i] = keys[i] == highest ? 0 : keys[i];
    if (k == 0 || k == lane_index()) own = highest;
  }
  const float score = value_of_rank((own & ~0xffU) | 0x80), top = __shfl_sync(kAllLanes, score, 0);
  const float mass = lane_index() < routing.used ? fast_exp2((score - top) * std::numbers::log2e_v<float>) : 0;
  return {static_cast<int>(~own & 0xff), __fdividef(mass, lanes_sum<kMaxUsedExperts>(mass))};
}

// Experts are added in the order of their choice.
__device__ inline float2 add_expert(float2 total, float2 results, float weight) {
  return {fmaf(results.x, weight, total.x), fmaf(results.y, weight, total.y)};
}

}  // namespace quern::cuda
