// The two formats whose 4-bit codes pick from one table of unevenly spaced levels.
#pragma once

#include "formats/fields.h"

namespace quern {

struct NonLinearFormat : IntegerFormat {
  static constexpr CodeClass kClass = CodeClass::kTable;
  static constexpr int kCodeBits = 4;
  static constexpr int kCodeBias = 128;

  // The ggml authors chose these values, as part of the format's definition.
  QUERN_PORTABLE static constexpr int level(int code) {
    constexpr int8_t kValues[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    return kValues[code] + kCodeBias;
  }
};

struct IQ4_NL : NonLinearFormat {
  static constexpr Format kFormat{20};
  static constexpr const char* kName = "IQ4_NL";

  Half d;
  BitPlanes<4, 16> codes;

  [[nodiscard]] QUERN_PORTABLE Half scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE int code(int i) const { return codes[i]; }
};
static_assert(sizeof(IQ4_NL) == 18);

struct IQ4_XS : NonLinearFormat {
  static constexpr Format kFormat{23};
  static constexpr const char* kName = "IQ4_XS";
  static constexpr int kBlockWeights = 256;
  static constexpr int kGroupScaleBits = 6;
  static constexpr int kGroupScaleBias = 32;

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
