#pragma once

#include "formats/fields.h"

namespace quern {

struct Q4_K : IntegerFormat {
  static constexpr Format kFormat{12};
  static constexpr const char* kName = "Q4_K";
  static constexpr int kCodeBits = 4;
  static constexpr int kBlockWeights = 256;
  static constexpr bool kHasOffset = true;
  static constexpr int kGroupScaleBits = 6;

  Half d, dmin;
  ScalesAndMinimums groups;
  BitPlanes<4, 32> codes[4];

  [[nodiscard]] QUERN_PORTABLE Half scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE Half offset() const { return dmin.negated(); }
  [[nodiscard]] QUERN_PORTABLE int group_scale(int group) const { return groups.scale(group); }
  [[nodiscard]] QUERN_PORTABLE int group_offset(int group) const { return groups.minimum(group); }
  [[nodiscard]] QUERN_PORTABLE int code(int i) const { return codes[i / 64][i % 64]; }
};
static_assert(sizeof(Q4_K) == 144);

}  // namespace quern
