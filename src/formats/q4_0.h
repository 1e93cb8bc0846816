#pragma once

#include "formats/fields.h"

namespace quern {

struct Q4_0 : IntegerFormat {
  static constexpr Format kFormat{2};
  static constexpr const char* kName = "Q4_0";
  static constexpr int kCodeBits = 4;
  static constexpr int kCodeBias = 8;

  Half d;
  BitPlanes<4, 16> codes;

  [[nodiscard]] QUERN_PORTABLE Half scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE int code(int i) const { return codes[i]; }
};
static_assert(sizeof(Q4_0) == 18);

}  // namespace quern
