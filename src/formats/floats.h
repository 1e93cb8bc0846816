#pragma once

#include "formats/block.h"
#include "quern/data_type.h"

namespace quern {

struct F32 {
  QUERN_FLOAT_FORMAT(F32, 0);
  static QUERN_CONSTANT DataType kType = DataType::kF32;

  float weight;

  [[nodiscard]] QUERN_PORTABLE float value() const { return weight; }
};
static_assert(sizeof(F32) == 4);

struct F16 {
  QUERN_FLOAT_FORMAT(F16, 1);
  static QUERN_CONSTANT DataType kType = DataType::kF16;

  Half weight;

  [[nodiscard]] QUERN_PORTABLE float value() const { return weight.value(); }
};
static_assert(sizeof(F16) == 2);

struct BF16 {
  QUERN_FLOAT_FORMAT(BF16, 30);
  static QUERN_CONSTANT DataType kType = DataType::kBF16;

  uint16_t high_bits;

  [[nodiscard]] QUERN_PORTABLE float value() const { return float_from_bits(uint32_t{high_bits} << 16); }
};
static_assert(sizeof(BF16) == 2);

}  // namespace quern
