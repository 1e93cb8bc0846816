#pragma once

#include "formats/fields.h"

namespace quern {

struct Q4_1 : IntegerFormat {
  static constexpr Format kFormat{3};
  static constexpr const char* kName = "Q4_1";
  static constexpr int kCodeBits = 4;
  static constexpr bool kHasOffset = true;

  Half d, m;
  BitPlanes<4, 16> codes;

  [[nodiscard]] QUERN_PORTABLE Half scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE Half offset() const { return m; }
  [[nodiscard]] QUERN_PORTABLE int code(int i) const { return codes[i]; }
};
static_assert(sizeof(Q4_1) == 20);

}  // namespace quern
