#pragma once

#include "formats/fields.h"

namespace quern {

struct Q2_K {
  using Codes = IntegerCodes</*bits=*/2>;
  using Groups = BlockOf<256, /*group=*/16, /*scale bits=*/4>;
  QUERN_BLOCK_FORMAT(Q2_K, 10);
  static QUERN_CONSTANT bool kHasOffset = true;

  uint8_t groups[16];  // the scale in the low nibble, the minimum in the high one
  BitPlanes<2, 32> codes[2];
  Half d, dmin;

  [[nodiscard]] QUERN_PORTABLE Half scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE Half offset() const { return dmin.negated(); }
  [[nodiscard]] QUERN_PORTABLE int group_scale(int group) const { return groups[group] & 15; }
  [[nodiscard]] QUERN_PORTABLE int group_offset(int group) const { return groups[group] >> 4; }
  [[nodiscard]] QUERN_PORTABLE int code(int i) const { return codes[i / 128][i % 128]; }
};
static_assert(sizeof(Q2_K) == 84);

}  // namespace quern
