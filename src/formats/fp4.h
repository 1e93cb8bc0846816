// The two formats whose codes are 4-bit floats.
#pragma once

#include "formats/fields.h"

namespace quern {

struct Float4Codes {
  static QUERN_CONSTANT CodeClass kClass = CodeClass::kTable;
  static QUERN_CONSTANT int kBits = 4;
  static QUERN_CONSTANT int kBias = 16;
  static QUERN_CONSTANT float kUnit = 1;

  // Twice the value of a sign bit, two bits of exponent and one of mantissa.
  QUERN_PORTABLE static constexpr int level(int code) {
    const int exponent = code >> 1 & 3, mantissa = code & 1;
    const int magnitude = exponent == 0 ? mantissa : (2 + mantissa) << (exponent - 1);
    return kBias + (code < 8 ? magnitude : -magnitude);
  }
};

struct MXFP4 {
  using Codes = Float4Codes;
  using Groups = BlockOf<32>;
  QUERN_BLOCK_FORMAT(MXFP4, 39);
  static QUERN_CONSTANT bool kHasOffset = false;

  HalvedE8M0 d;
  BitPlanes<4, 16> codes;

  [[nodiscard]] QUERN_PORTABLE HalvedE8M0 scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE int code(int i) const { return codes[i]; }
};
static_assert(sizeof(MXFP4) == 17);

struct NVFP4 {
  using Codes = Float4Codes;
  using Groups = BlockOf<64, /*group=*/16>;
  QUERN_BLOCK_FORMAT(NVFP4, 40);
  static QUERN_CONSTANT bool kHasOffset = false;

  HalvedE4M3 scales[4];
  BitPlanes<4, 8> codes[4];

  [[nodiscard]] QUERN_PORTABLE HalvedE4M3 scale(int group) const { return scales[group]; }
  [[nodiscard]] QUERN_PORTABLE int code(int i) const { return codes[i / 16][i % 16]; }
};
static_assert(sizeof(NVFP4) == 36);

}  // namespace quern
