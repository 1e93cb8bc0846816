#pragma once

#include "formats/fields.h"

namespace quern {

struct Q6_K : IntegerFormat {
  static constexpr Format kFormat{14};
  static constexpr const char* kName = "Q6_K";
  static constexpr int kCodeBits = 6;
  static constexpr int kCodeBias = 32;
  static constexpr int kBlockWeights = 256;
  static constexpr int kGroupWeights = 16;
  static constexpr int kGroupScaleBits = 8;
  static constexpr int kGroupScaleBias = 128;

  BitPlanes<4, 64> low[2];
  BitPlanes<2, 32> high[2];
  int8_t scales[16];
  Half d;

  [[nodiscard]] QUERN_PORTABLE Half scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE int group_scale(int group) const { return scales[group]; }
  [[nodiscard]] QUERN_PORTABLE int code(int i) const { return low[i / 128][i % 128] | high[i / 128][i % 128] << 4; }
};
static_assert(sizeof(Q6_K) == 210);

}  // namespace quern
