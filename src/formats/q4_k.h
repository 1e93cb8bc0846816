#pragma once

#include "formats/fields.h"

namespace quern {

struct Q4_K {
  using Codes = IntegerCodes</*bits=*/4>;
  using Groups = BlockOf<256, /*group=*/32, /*scale bits=*/6>;
  QUERN_BLOCK_FORMAT(Q4_K, 12);
  static QUERN_CONSTANT bool kHasOffset = true;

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
