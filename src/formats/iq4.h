// The two formats whose 4-bit codes pick from one table of unevenly spaced levels.
#pragma once

#include "formats/fields.h"

namespace quern {

struct NonLinearCodes {
  static QUERN_CONSTANT CodeClass kClass = CodeClass::kTable;
  static QUERN_CONSTANT int kBits = 4;
  static QUERN_CONSTANT int kBias = 128;
  static QUERN_CONSTANT float kUnit = 1;

  // The ggml authors chose these values, as part of the format's definition.
  QUERN_PORTABLE static constexpr int level(int code) {
    constexpr int8_t kValues[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    return kValues[code] + kBias;
  }
};

struct IQ4_NL {
  using Codes = NonLinearCodes;
  using Groups = BlockOf<32>;
  QUERN_BLOCK_FORMAT(IQ4_NL, 20);
  static QUERN_CONSTANT bool kHasOffset = false;

  Half d;
  BitPlanes<4, 16> codes;

  [[nodiscard]] QUERN_PORTABLE Half scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE int code(int i) const { return codes[i]; }
};
static_assert(sizeof(IQ4_NL) == 18);

struct IQ4_XS {
  using Codes = NonLinearCodes;
  using Groups = BlockOf<256, /*group=*/32, /*scale bits=*/6, /*bias=*/32>;
  QUERN_BLOCK_FORMAT(IQ4_XS, 23);
  static QUERN_CONSTANT bool kHasOffset = false;

  Half d;
  PackedFields<2, 2> high_scales;
  PackedFields<4, 4> low_scales;
  BitPlanes<4, 16> codes[8];

  [[nodiscard]] QUERN_PORTABLE Half scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE int group_scale(int group) const {
    return (low_scales[group] | high_scales[group] << 4) - kGroupScaleBias;
  }
  [[nodiscard]] QUERN_PORTABLE int code(int i) const { return codes[i / 32][i % 32]; }
};
static_assert(sizeof(IQ4_XS) == 136);

}  // namespace quern
