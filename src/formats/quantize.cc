#include "formats/quantize.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "quern/error.h"

namespace quern {
namespace {

// Orders as the magnitudes do, with NaN last.
int32_t magnitude_bits(float value) { return std::bit_cast<int32_t>(value) & 0x7fffffff; }

// Equal to std::round, but compilers vectorize it.
int round_half_away(float value) { return static_cast<int>(value + std::copysign(0x1.fffffep-2F, value)); }

Q8_0 quantize_block(std::span<const float, Q8_0::kBlockWeights> weights) {
  int32_t largest_bits = 0;
  for (const float weight : weights) largest_bits = std::max(largest_bits, magnitude_bits(weight));
  const auto largest = std::bit_cast<float>(largest_bits);
  const float scale = largest / 127;
  Q8_0 block{.d = to_half(scale)};
  if (!std::isfinite(block.d.value())) throw Error(fmt::format("Q8_0 can't hold a weight of magnitude {}", largest));

  const float inverse = std::isnormal(scale) ? 1 / scale : 0;
  for (size_t i = 0; i < weights.size(); ++i)
    block.values[i] = static_cast<int8_t>(round_half_away(weights[i] * inverse));
  return block;
}

}  // namespace

Half to_half(float value) {
  const int32_t bits = magnitude_bits(value);
  const float magnitude = std::abs(value);
  int32_t half = 0;
  if (std::isnan(value)) {
    half = 0x7e00;
  } else if (magnitude < 0x1p-14F) {
    half = static_cast<int32_t>(std::nearbyint(magnitude * 0x1p24F));
  } else {
    const int32_t rounded = (bits + 0xfff + (bits >> 13 & 1)) >> 13;
    half = std::min(rounded - ((127 - 15) << 10), 0x7c00);
  }
  return {static_cast<uint16_t>(std::signbit(value) ? half | 0x8000 : half)};
}

void quantize(std::span<const float> weights, std::span<Q8_0> blocks) {
  for (size_t i = 0; i < blocks.size(); ++i) {
    blocks[i] = quantize_block(weights.subspan(i * Q8_0::kBlockWeights).first<Q8_0::kBlockWeights>());
  }
}

}  // namespace quern
