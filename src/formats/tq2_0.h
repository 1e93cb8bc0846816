#pragma once

#include "formats/fields.h"

namespace quern {

struct TQ2_0 : IntegerFormat {
  static constexpr Format kFormat{35};
  static constexpr const char* kName = "TQ2_0";
  static constexpr int kCodeBits = 2;
  static constexpr int kCodeBias = 1;
  static constexpr int kBlockWeights = 256;

  BitPlanes<2, 32> codes[2];
  Half d;

  [[nodiscard]] QUERN_PORTABLE Half scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE int code(int i) const { return codes[i / 128][i % 128]; }
};
static_assert(sizeof(TQ2_0) == 66);

}  // namespace quern
