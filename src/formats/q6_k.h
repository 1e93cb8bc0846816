#pragma once

#include "formats/fields.h"

namespace quern {

struct Q6_K {
  using Codes = IntegerCodes</*bits=*/6, /*bias=*/32>;
  using Groups = BlockOf<256, /*group=*/16, /*scale bits=*/8, /*bias=*/128>;
  QUERN_BLOCK_FORMAT(Q6_K, 14);
  static QUERN_CONSTANT bool kHasOffset = false;

  BitPlanes<4, 64> low[2];
  BitPlanes<2, 32> high[2];
  int8_t scales[16];
  Half d;

  [[nodiscard]] QUERN_PORTABLE Half scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE int group_scale(int group) const { return scales[group]; }
  [[nodiscard]] QUERN_PORTABLE int code(int i) const { return low[i / 128][i % 128] | high[i / 128][i % 128] << 4; }
};
static_assert(sizeof(Q6_K) == 210);

}  // namespace quern
