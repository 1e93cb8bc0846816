// The two formats whose entries hold one of eight magnitudes. A flag is a sign.
#pragma once

#include "formats/codebooks.h"
#include "formats/fields.h"

namespace quern {

struct IQ3_XXS {
  using Codebook = Iq3XxsCodebook;
  using Codes = SignedCodes<Codebook, /*bits=*/4, /*bias=*/64, /*units in one=*/4>;
  using Groups = OddGroupsOf<32, /*scale bits=*/4>;
  QUERN_BLOCK_FORMAT(IQ3_XXS, 18);
  static QUERN_CONSTANT bool kHasOffset = false;
  static QUERN_CONSTANT int kFlagWeights = 1;
  static QUERN_CONSTANT bool kHasEvenFlags = true;

  Half d;
  uint8_t indexes[64];
  SignsAndScale groups[8];

  [[nodiscard]] QUERN_PORTABLE Half scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE int group_scale(int group) const { return 2 * groups[group].scale() + 1; }
  [[nodiscard]] QUERN_PORTABLE int index(int run) const { return indexes[run]; }
  [[nodiscard]] QUERN_PORTABLE int flag(int i) const { return groups[i / 32].sign(i % 32); }
};
static_assert(sizeof(IQ3_XXS) == 98);

struct IQ3_S {
  using Codebook = Iq3SCodebook;
  using Codes = SignedCodes<Codebook, /*bits=*/4, /*bias=*/16, /*units in one=*/1>;
  using Groups = OddGroupsOf<32, /*scale bits=*/4>;
  QUERN_BLOCK_FORMAT(IQ3_S, 21);
  static QUERN_CONSTANT bool kHasOffset = false;
  static QUERN_CONSTANT int kFlagWeights = 1;
  static QUERN_CONSTANT bool kHasEvenFlags = false;

  Half d;
  uint8_t low[64];
  PackedFields<1, 8> high;
  PackedFields<1, 32> signs;
  PackedFields<4, 4> scales;

  [[nodiscard]] QUERN_PORTABLE Half scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE int group_scale(int group) const { return 2 * scales[group] + 1; }
  [[nodiscard]] QUERN_PORTABLE int index(int run) const { return low[run] | high[run] << 8; }
  [[nodiscard]] QUERN_PORTABLE int flag(int i) const { return signs[i]; }
};
static_assert(sizeof(IQ3_S) == 110);

}  // namespace quern
