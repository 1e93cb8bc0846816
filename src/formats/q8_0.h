#pragma once

#include "formats/block.h"

namespace quern {

struct Q8_0 : IntegerFormat {
  static constexpr Format kFormat{8};
  static constexpr const char* kName = "Q8_0";
  static constexpr int kCodeBits = 8;
  static constexpr int kCodeBias = 128;

  Half d;
  int8_t values[32];

  [[nodiscard]] QUERN_PORTABLE Half scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE int code(int i) const { return values[i] + kCodeBias; }
};
static_assert(sizeof(Q8_0) == 34);

}  // namespace quern
