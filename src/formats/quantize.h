#pragma once

#include <span>

#include "formats/q8_0.h"

namespace quern {

// The nearest binary16, with ties to even.
Half to_half(float value);

// Fills `blocks` from 32 weights each. Throws if a weight is not finite or too large for a block's scale.
void quantize(std::span<const float> weights, std::span<Q8_0> blocks);

}  // namespace quern
