#pragma once

#include "formats/fields.h"

namespace quern {

struct Q5_1 {
  using Codes = IntegerCodes</*bits=*/5>;
  using Groups = BlockOf<32>;
  QUERN_BLOCK_FORMAT(Q5_1, 7);
  static QUERN_CONSTANT bool kHasOffset = true;

  Half d, m;
  PackedFields<1, 4> high;
  BitPlanes<4, 16> low;

  [[nodiscard]] QUERN_PORTABLE Half scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE Half offset() const { return m; }
  [[nodiscard]] QUERN_PORTABLE int code(int i) const { return low[i] | high[i] << 4; }
};
static_assert(sizeof(Q5_1) == 24);

}  // namespace quern
