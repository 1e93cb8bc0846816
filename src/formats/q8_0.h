#pragma once

#include "formats/block.h"

namespace quern {

struct Q8_0 {
  using Codes = IntegerCodes</*bits=*/8, /*bias=*/128>;
  using Groups = BlockOf<32>;
  QUERN_BLOCK_FORMAT(Q8_0, 8);
  static QUERN_CONSTANT bool kHasOffset = false;

  Half d;
  int8_t values[32];

  [[nodiscard]] QUERN_PORTABLE Half scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE int code(int i) const { return values[i] + kCodeBias; }
};
static_assert(sizeof(Q8_0) == 34);

}  // namespace quern
