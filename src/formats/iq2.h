// The three formats whose entries hold one of three magnitudes. A flag is a sign.
#pragma once

#include "formats/codebooks.h"
#include "formats/fields.h"

namespace quern {

template <class Codebook>
using ThreeMagnitudes = SignedCodes<Codebook, /*bits=*/3, /*bias=*/64, /*units in one=*/8>;

struct IQ2_XXS {
  using Codebook = Iq2XxsCodebook;
  using Codes = ThreeMagnitudes<Codebook>;
  using Groups = OddGroupsOf<32, /*scale bits=*/4>;
  QUERN_BLOCK_FORMAT(IQ2_XXS, 16);
  static QUERN_CONSTANT bool kHasOffset = false;
  static QUERN_CONSTANT int kFlagWeights = 1;
  static QUERN_CONSTANT bool kHasEvenFlags = true;

  Half d;
  struct {
    uint8_t indexes[4];
    SignsAndScale rest;
  } groups[8];

  [[nodiscard]] QUERN_PORTABLE Half scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE int group_scale(int group) const { return 2 * groups[group].rest.scale() + 1; }
  [[nodiscard]] QUERN_PORTABLE int index(int run) const { return groups[run / 4].indexes[run % 4]; }
  [[nodiscard]] QUERN_PORTABLE int flag(int i) const { return groups[i / 32].rest.sign(i % 32); }
};
static_assert(sizeof(IQ2_XXS) == 66);

struct IQ2_XS {
  using Codebook = Iq2XsCodebook;
  using Codes = ThreeMagnitudes<Codebook>;
  using Groups = OddGroupsOf<16, /*scale bits=*/4>;
  QUERN_BLOCK_FORMAT(IQ2_XS, 17);
  static QUERN_CONSTANT bool kHasOffset = false;
  static QUERN_CONSTANT int kFlagWeights = 1;
  static QUERN_CONSTANT bool kHasEvenFlags = true;

  Half d;
  uint16_t runs[32];  // the index, then seven signs
  PackedFields<4, 8> scales;

  [[nodiscard]] QUERN_PORTABLE Half scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE int group_scale(int group) const { return 2 * scales[group] + 1; }
  [[nodiscard]] QUERN_PORTABLE int index(int run) const { return runs[run] & 511; }
  [[nodiscard]] QUERN_PORTABLE int flag(int i) const { return even_sign(runs[i / 8] >> 9, i % 8); }
};
static_assert(sizeof(IQ2_XS) == 74);

struct IQ2_S {
  using Codebook = Iq2SCodebook;
  using Codes = ThreeMagnitudes<Codebook>;
  using Groups = OddGroupsOf<16, /*scale bits=*/4>;
  QUERN_BLOCK_FORMAT(IQ2_S, 22);
  static QUERN_CONSTANT bool kHasOffset = false;
  static QUERN_CONSTANT int kFlagWeights = 1;
  static QUERN_CONSTANT bool kHasEvenFlags = false;

  Half d;
  uint8_t low[32];
  PackedFields<1, 32> signs;
  PackedFields<2, 8> high;
  PackedFields<4, 8> scales;

  [[nodiscard]] QUERN_PORTABLE Half scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE int group_scale(int group) const { return 2 * scales[group] + 1; }
  [[nodiscard]] QUERN_PORTABLE int index(int run) const { return low[run] | high[run] << 8; }
  [[nodiscard]] QUERN_PORTABLE int flag(int i) const { return signs[i]; }
};
static_assert(sizeof(IQ2_S) == 82);

}  // namespace quern
