// Formats that predate GGUF, so that only the tensor API has them. Their ids are Quern's own.
#pragma once

#include "formats/fields.h"

namespace quern {

template <int kWeights>
struct FirstGenerationFormat : IntegerFormat {
  static constexpr bool kIsInGguf = false;
  static constexpr int kCodeBits = 4;
  static constexpr int kBlockWeights = kWeights;
  static constexpr int kGroupWeights = kWeights;
};

template <class Scale, int kWeights>
struct CentredNibbles : FirstGenerationFormat<kWeights> {
  static constexpr int kCodeBias = 8;

  Scale d;
  PackedFields<4, kWeights / 2> codes;

  [[nodiscard]] QUERN_PORTABLE Scale scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE int code(int i) const { return codes[i]; }
};

template <class Scale, int kWeights>
struct OffsetNibbles : FirstGenerationFormat<kWeights> {
  static constexpr bool kHasOffset = true;

  Scale d, m;
  PackedFields<4, kWeights / 2> codes;

  [[nodiscard]] QUERN_PORTABLE Scale scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE Scale offset() const { return m; }
  [[nodiscard]] QUERN_PORTABLE int code(int i) const { return codes[i]; }
};

struct Q4_0_V1 : CentredNibbles<Single, 32> {
  static constexpr Format kFormat{1002};
  static constexpr const char* kName = "Q4_0_V1";
};
static_assert(sizeof(Q4_0_V1) == 20);

struct Q4_1_V1 : OffsetNibbles<Single, 32> {
  static constexpr Format kFormat{1003};
  static constexpr const char* kName = "Q4_1_V1";
};
static_assert(sizeof(Q4_1_V1) == 24);

struct Q4_2 : CentredNibbles<Half, 16> {
  static constexpr Format kFormat{1004};
  static constexpr const char* kName = "Q4_2";
};
static_assert(sizeof(Q4_2) == 10);

struct Q4_3 : OffsetNibbles<Half, 16> {
  static constexpr Format kFormat{1005};
  static constexpr const char* kName = "Q4_3";
};
static_assert(sizeof(Q4_3) == 12);

}  // namespace quern
