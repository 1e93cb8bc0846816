// The two formats whose entries hold one of eight magnitudes. A flag is a sign.
#pragma once

#include "formats/codebooks.h"
#include "formats/fields.h"

namespace quern {

struct IQ3_XXS : SignedCodebookFormat<Iq3XxsCodebook, 4, 64> {
  static constexpr Format kFormat{18};
  static constexpr const char* kName = "IQ3_XXS";
  static constexpr float kUnit = 0.25F;
  static constexpr bool kHasEvenFlags = true;

  Half d;
  uint8_t indexes[64];
  SignsAndScale groups[8];

  [[nodiscard]] QUERN_PORTABLE Half scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE int group_scale(int group) const { return 2 * groups[group].scale() + 1; }
  [[nodiscard]] QUERN_PORTABLE int index(int run) const { return indexes[run]; }
  [[nodiscard]] QUERN_PORTABLE int flag(int i) const { return groups[i / 32].sign(i % 32); }
};
static_assert(sizeof(IQ3_XXS) == 98);

struct IQ3_S : SignedCodebookFormat<Iq3SCodebook, 4, 16> {
  static constexpr Format kFormat{21};
  static constexpr const char* kName = "IQ3_S";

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
