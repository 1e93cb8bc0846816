#pragma once

#include "formats/fields.h"

namespace quern {

struct Q5_0 {
  using Codes = IntegerCodes</*bits=*/5, /*bias=*/16>;
  using Groups = BlockOf<32>;
  QUERN_BLOCK_FORMAT(Q5_0, 6);
  static QUERN_CONSTANT bool kHasOffset = false;

  Half d;
  PackedFields<1, 4> high;
  BitPlanes<4, 16> low;

  [[nodiscard]] QUERN_PORTABLE Half scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE int code(int i) const { return low[i] | high[i] << 4; }
};
static_assert(sizeof(Q5_0) == 22);

}  // namespace quern
