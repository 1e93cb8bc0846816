#pragma once

#include "formats/fields.h"

namespace quern {

struct Q3_K : IntegerFormat {
  static constexpr Format kFormat{11};
  static constexpr const char* kName = "Q3_K";
  static constexpr int kCodeBits = 3;
  static constexpr int kCodeBias = 4;
  static constexpr int kBlockWeights = 256;
  static constexpr int kGroupWeights = 16;
  static constexpr int kGroupScaleBits = 6;
  static constexpr int kGroupScaleBias = 32;

  BitPlanes<1, 32> high;
  BitPlanes<2, 32> low[2];
  BitPlanes<4, 8> low_scales;
  BitPlanes<2, 4> high_scales;
  Half d;

  [[nodiscard]] QUERN_PORTABLE Half scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE int group_scale(int group) const {
    return (low_scales[group] | high_scales[group] << 4) - kGroupScaleBias;
  }
  [[nodiscard]] QUERN_PORTABLE int code(int i) const { return low[i / 128][i % 128] | high[i] << 2; }
};
static_assert(sizeof(Q3_K) == 110);

}  // namespace quern
