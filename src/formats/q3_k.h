#pragma once

#include "formats/fields.h"

namespace quern {

struct Q3_K {
  using Codes = IntegerCodes</*bits=*/3, /*bias=*/4>;
  using Groups = BlockOf<256, /*group=*/16, /*scale bits=*/6, /*bias=*/32>;
  QUERN_BLOCK_FORMAT(Q3_K, 11);
  static QUERN_CONSTANT bool kHasOffset = false;

  BitPlanes<1, 32> high;
  BitPlanes<2, 32> low[2];
  BitPlanes<4, 8> low_scales;
  BitPlanes<2, 4> high_scales;
  Half d;

  [[nodiscard]] QUERN_PORTABLE Half scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE int group_scale(int group) const {
    return (low_scales[group] | high_scales[group] << 4) - kGroupScaleBias;
  }
  [[nodiscard]] QUERN_PORTABLE int code(int i) const { return low[i / 128][i % 128] | high[i] << 2; }
};
static_assert(sizeof(Q3_K) == 110);

}  // namespace quern
