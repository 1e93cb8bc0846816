#pragma once

#include "formats/fields.h"

namespace quern {

struct TQ1_0 : IntegerFormat {
  static constexpr Format kFormat{34};
  static constexpr const char* kName = "TQ1_0";
  static constexpr CodeClass kClass = CodeClass::kTernary;
  static constexpr int kCodeBits = 2;
  static constexpr int kCodeBias = 1;
  static constexpr int kBlockWeights = 256;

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
