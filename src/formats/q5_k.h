#pragma once

#include "formats/fields.h"

namespace quern {

struct Q5_K {
  using Codes = IntegerCodes</*bits=*/5>;
  using Groups = BlockOf<256, /*group=*/32, /*scale bits=*/6>;
  QUERN_BLOCK_FORMAT(Q5_K, 13);
  static QUERN_CONSTANT bool kHasOffset = true;

  Half d, dmin;
  ScalesAndMinimums groups;
  BitPlanes<1, 32> high;
  BitPlanes<4, 32> low[4];

  [[nodiscard]] QUERN_PORTABLE Half scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE Half offset() const { return dmin.negated(); }
  [[nodiscard]] QUERN_PORTABLE int group_scale(int group) const { return groups.scale(group); }
  [[nodiscard]] QUERN_PORTABLE int group_offset(int group) const { return groups.minimum(group); }
  [[nodiscard]] QUERN_PORTABLE int code(int i) const { return low[i / 64][i % 64] | high[i] << 4; }
};
static_assert(sizeof(Q5_K) == 176);

}  // namespace quern
