#pragma once

#include "formats/fields.h"

namespace quern {

struct Q4_1 {
  using Codes = IntegerCodes</*bits=*/4>;
  using Groups = BlockOf<32>;
  QUERN_BLOCK_FORMAT(Q4_1, 3);
  static QUERN_CONSTANT bool kHasOffset = true;

  Half d, m;
  BitPlanes<4, 16> codes;

  [[nodiscard]] QUERN_PORTABLE Half scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE Half offset() const { return m; }
  [[nodiscard]] QUERN_PORTABLE int code(int i) const { return codes[i]; }
};
static_assert(sizeof(Q4_1) == 20);

}  // namespace quern
