#pragma once

#include "formats/fields.h"

namespace quern {

struct TQ1_0 {
  using Codes = IntegerCodes</*bits=*/2, /*bias=*/1, CodeClass::kTernary>;
  using Groups = BlockOf<256, /*group=*/32>;
  QUERN_BLOCK_FORMAT(TQ1_0, 34);
  static QUERN_CONSTANT bool kHasOffset = false;

  TritPlanes<32> first;
  TritPlanes<16> second;
  TritPlanes<4> last;
  Half d;

  [[nodiscard]] QUERN_PORTABLE Half scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE int code(int i) const {
    return i < 160 ? first[i] : i < 240 ? second[i - 160] : last[i - 240];
  }
};
static_assert(sizeof(TQ1_0) == 54);

}  // namespace quern
