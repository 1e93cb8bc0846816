// The one definition of RoPE's frequencies, for models and for the operation, on the host and the GPU.
#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>

#include "formats/scales.h"
#include "quern/operations.h"

namespace quern {

class RopeFrequencies {
 public:
  RopeFrequencies(int64_t pairs, double base, double scaling, const std::optional<Yarn>& yarn = {})
      : pairs_(static_cast<double>(pairs)), base_(base), log2_ratio_(-std::log2(base) / pairs_), scaled_(1 / scaling) {
    if (!yarn) return;
    const auto pair_that_turns = [&](double times) {
      return std::log2(2 * std::numbers::pi * times / static_cast<double>(yarn->original_context)) / log2_ratio_;
    };
    const double fast = pair_that_turns(yarn->beta_fast), slow = pair_that_turns(yarn->beta_slow);
    // Models were trained with these limits, though the upper one counts elements instead of pairs.
    blend_start_ = std::max(yarn->whole_pairs ? std::floor(fast) : fast, 0.0);
    const double blend_end = std::min(yarn->whole_pairs ? std::ceil(slow) : slow, 2 * pairs_ - 1);
    blend_rate_ = 1 / std::max(blend_end - blend_start_, 0.001);
  }

  // Of options that have been completed, as in a RopeCall.
  explicit RopeFrequencies(const RopeOptions& options)
      : RopeFrequencies(options.rotated.value_or(0) / 2, options.base, options.scaling, options.yarn) {}

  // In radians a position, before the pair's frequency factor.
  QUERN_PORTABLE double operator()(int64_t pair) const {
    const auto place = static_cast<double>(pair);
#ifdef __CUDA_ARCH__
    const double plain = exp2(place * log2_ratio_);  // far cheaper than pow, and only a few last bits off
#else
    const double plain = std::pow(base_, -place / pairs_);
#endif
    if (blend_rate_ == 0) return plain * scaled_;
    const double share = fmin(fmax((place - blend_start_) * blend_rate_, 0.0), 1.0);
    return plain * (1 - share + share * scaled_);
  }

 private:
  double pairs_, base_, log2_ratio_, scaled_;
  double blend_start_ = 0, blend_rate_ = 0;  // YaRN's
};

inline float rotation_magnitude(const RopeOptions& options) {
  return options.yarn ? options.yarn->magnitude.value_or(1) : 1;
}

}  // namespace quern
