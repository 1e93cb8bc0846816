#pragma once

#include "formats/fields.h"

namespace quern {

struct TQ2_0 {
  using Codes = IntegerCodes</*bits=*/2, /*bias=*/1>;
  using Groups = BlockOf<256, /*group=*/32>;
  QUERN_BLOCK_FORMAT(TQ2_0, 35);
  static QUERN_CONSTANT bool kHasOffset = false;

  BitPlanes<2, 32> codes[2];
  Half d;

  [[nodiscard]] QUERN_PORTABLE Half scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE int code(int i) const { return codes[i / 128][i % 128]; }
};
static_assert(sizeof(TQ2_0) == 66);

}  // namespace quern
