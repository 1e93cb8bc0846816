// The two formats whose entries hold -1, 0 and 1. A clear flag moves those an eighth up, and a set one an eighth down.
#pragma once

#include "formats/codebooks.h"
#include "formats/fields.h"

namespace quern {

struct ShiftedTernaryCodes {
  static QUERN_CONSTANT CodeClass kClass = CodeClass::kCodebook;
  static QUERN_CONSTANT int kBits = 3;
  static QUERN_CONSTANT int kBias = 16;
  static QUERN_CONSTANT float kUnit = 0.125F;

  QUERN_PORTABLE static constexpr int level(int code) {
    return kBias + 8 * Iq1Codebook::value(code % 4) + (code < 4 ? 1 : -1);
  }
};

struct IQ1_S {
  using Codebook = Iq1Codebook;
  using Codes = ShiftedTernaryCodes;
  using Groups = OddGroupsOf<32, /*scale bits=*/3>;
  QUERN_BLOCK_FORMAT(IQ1_S, 19);
  static QUERN_CONSTANT bool kHasOffset = false;
  static QUERN_CONSTANT int kFlagWeights = 32;
  static QUERN_CONSTANT bool kHasEvenFlags = false;

  Half d;
  uint8_t low[32];
  uint16_t groups[8];  // the high 3 bits of four indexes, the scale and the flag

  [[nodiscard]] QUERN_PORTABLE Half scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE int group_scale(int group) const { return 2 * (groups[group] >> 12 & 7) + 1; }
  [[nodiscard]] QUERN_PORTABLE int index(int run) const { return low[run] | (groups[run / 4] >> run % 4 * 3 & 7) << 8; }
  [[nodiscard]] QUERN_PORTABLE int flag(int i) const { return groups[i / 32] >> 15; }
};
static_assert(sizeof(IQ1_S) == 50);

struct IQ1_M {
  using Codebook = Iq1Codebook;
  using Codes = ShiftedTernaryCodes;
  using Groups = OddGroupsOf<16, /*scale bits=*/3>;
  QUERN_BLOCK_FORMAT(IQ1_M, 29);
  static QUERN_CONSTANT bool kHasOffset = false;
  static QUERN_CONSTANT int kFlagWeights = 8;
  static QUERN_CONSTANT bool kHasEvenFlags = false;

  uint8_t low[32];
  PackedFields<4, 16> high;  // 3 bits of an index, and its flag
  uint16_t scales[4];        // four group scales, and a nibble of the block's

  [[nodiscard]] QUERN_PORTABLE Half scale() const {
    return {
        static_cast<uint16_t>(scales[0] >> 12 | scales[1] >> 12 << 4 | scales[2] >> 12 << 8 | scales[3] >> 12 << 12)};
  }
  [[nodiscard]] QUERN_PORTABLE int group_scale(int group) const {
    return 2 * (scales[group / 4] >> group % 4 * 3 & 7) + 1;
  }
  [[nodiscard]] QUERN_PORTABLE int index(int run) const { return low[run] | (high[run] & 7) << 8; }
  [[nodiscard]] QUERN_PORTABLE int flag(int i) const { return high[i / 8] >> 3; }
};
static_assert(sizeof(IQ1_M) == 56);

}  // namespace quern
