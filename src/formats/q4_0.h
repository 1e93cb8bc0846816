#pragma once

#include "formats/fields.h"

namespace quern {

struct Q4_0 {
  using Codes = IntegerCodes</*bits=*/4, /*bias=*/8>;
  using Groups = BlockOf<32>;
  QUERN_BLOCK_FORMAT(Q4_0, 2);
  static QUERN_CONSTANT bool kHasOffset = false;

  Half d;
  BitPlanes<4, 16> codes;

  [[nodiscard]] QUERN_PORTABLE Half scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE int code(int i) const { return codes[i]; }
};
static_assert(sizeof(Q4_0) == 18);

}  // namespace quern
