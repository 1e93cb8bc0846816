// The two formats whose codes are 4-bit floats.
#pragma once

#include "formats/fields.h"

namespace quern {

struct Float4Format : IntegerFormat {
  static constexpr CodeClass kClass = CodeClass::kTable;
  static constexpr int kCodeBits = 4;
  static constexpr int kCodeBias = 16;

  // Twice the value of a sign bit, two bits of exponent and one of mantissa.
  QUERN_PORTABLE static constexpr int level(int code) {
    const int exponent = code >> 1 & 3, mantissa = code & 1;
    const int magnitude = exponent == 0 ? mantissa : (2 + mantissa) << (exponent - 1);
    return kCodeBias + (code < 8 ? magnitude : -magnitude);
  }
};

struct MXFP4 : Float4Format {
  static constexpr Format kFormat{39};
  static constexpr const char* kName = "MXFP4";

  HalvedE8M0 d;
  BitPlanes<4, 16> codes;

  [[nodiscard]] QUERN_PORTABLE HalvedE8M0 scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE int code(int i) const { return codes[i]; }
};
static_assert(sizeof(MXFP4) == 17);

struct NVFP4 : Float4Format {
  static constexpr Format kFormat{40};
  static constexpr const char* kName = "NVFP4";
  static constexpr int kBlockWeights = 64;
  static constexpr int kGroupWeights = 16;

  HalvedE4M3 scales[4];
  BitPlanes<4, 8> codes[4];

  [[nodiscard]] QUERN_PORTABLE HalvedE4M3 scale(int group) const { return scales[group]; }
  [[nodiscard]] QUERN_PORTABLE int code(int i) const { return codes[i / 16][i % 16]; }
};
static_assert(sizeof(NVFP4) == 36);

}  // namespace quern
