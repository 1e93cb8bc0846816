// Nothing here overflows on the way, so the results are finite even under fast math.
#pragma once

#include "backends/metal/kernels/threads.metal"

namespace quern {
namespace msl {

inline float4 sigmoid(float4 x) {
  const float4 small = exp(-min(fabs(x), float4(128.0F)));
  return select(float4(1.0F), small, x < float4(0.0F)) / (1.0F + small);
}

inline float4 silu(float4 x) { return x * sigmoid(x); }

// The tanh form, as (1 + tanh(y)) / 2 is sigmoid(2y). Past 16, that is 0 or 1.
inline float4 gelu(float4 x) {
  constexpr float kTwiceRootOfTwoOverPi = 1.5957691216F;
  const float4 near = clamp(x, float4(-16.0F), float4(16.0F));
  return x * sigmoid(kTwiceRootOfTwoOverPi * near * (1.0F + 0.044715F * near * near));
}

// exp(score - base), which is 0 for a hidden score even if all others are hidden too.
inline float4 odds(float4 scores, float base) { return exp(scores - (base == -INFINITY ? 0.0F : base)); }
inline float odds(float score, float base) { return exp(score - (base == -INFINITY ? 0.0F : base)); }

}  // namespace msl
}  // namespace quern
