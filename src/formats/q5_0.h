#pragma once

#include "formats/fields.h"

namespace quern {

struct Q5_0 : IntegerFormat {
  static constexpr Format kFormat{6};
  static constexpr const char* kName = "Q5_0";
  static constexpr int kCodeBits = 5;
  static constexpr int kCodeBias = 16;

  Half d;
  PackedFields<1, 4> high;
  BitPlanes<4, 16> low;

  [[nodiscard]] QUERN_PORTABLE Half scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE int code(int i) const { return low[i] | high[i] << 4; }
};
static_assert(sizeof(Q5_0) == 22);

}  // namespace quern
