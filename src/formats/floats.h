#pragma once

#include "formats/block.h"
#include "quern/tensor.h"

namespace quern {

struct F32 : FloatFormat {
  static constexpr Format kFormat{0};
  static constexpr const char* kName = "F32";
  static constexpr DataType kType = DataType::kF32;

  float weight;

  [[nodiscard]] QUERN_PORTABLE float value() const { return weight; }
};
static_assert(sizeof(F32) == 4);

struct F16 : FloatFormat {
  static constexpr Format kFormat{1};
  static constexpr const char* kName = "F16";
  static constexpr DataType kType = DataType::kF16;

  Half weight;

  [[nodiscard]] QUERN_PORTABLE float value() const { return weight.value(); }
};
static_assert(sizeof(F16) == 2);

struct BF16 : FloatFormat {
  static constexpr Format kFormat{30};
  static constexpr const char* kName = "BF16";
  static constexpr DataType kType = DataType::kBF16;

  uint16_t high_bits;

  [[nodiscard]] QUERN_PORTABLE float value() const { return float_from_bits(uint32_t{high_bits} << 16); }
};
static_assert(sizeof(BF16) == 2);

}  // namespace quern
