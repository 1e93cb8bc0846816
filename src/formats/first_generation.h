// Formats that predate GGUF, so that only the tensor API has them. Their ids are Quern's own.
#pragma once

#include "formats/fields.h"

namespace quern {

struct Q4_0_V1 {
  using Codes = IntegerCodes</*bits=*/4, /*bias=*/8>;
  using Groups = BlockOf<32>;
  QUERN_BLOCK_FORMAT(Q4_0_V1, 1002);
  static QUERN_CONSTANT bool kHasOffset = false;

  Single d;
  PackedFields<4, 16> codes;

  [[nodiscard]] QUERN_PORTABLE Single scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE int code(int i) const { return codes[i]; }
};
static_assert(sizeof(Q4_0_V1) == 20);

struct Q4_1_V1 {
  using Codes = IntegerCodes</*bits=*/4>;
  using Groups = BlockOf<32>;
  QUERN_BLOCK_FORMAT(Q4_1_V1, 1003);
  static QUERN_CONSTANT bool kHasOffset = true;

  Single d, m;
  PackedFields<4, 16> codes;

  [[nodiscard]] QUERN_PORTABLE Single scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE Single offset() const { return m; }
  [[nodiscard]] QUERN_PORTABLE int code(int i) const { return codes[i]; }
};
static_assert(sizeof(Q4_1_V1) == 24);

struct Q4_2 {
  using Codes = IntegerCodes</*bits=*/4, /*bias=*/8>;
  using Groups = BlockOf<16>;
  QUERN_BLOCK_FORMAT(Q4_2, 1004);
  static QUERN_CONSTANT bool kHasOffset = false;

  Half d;
  PackedFields<4, 8> codes;

  [[nodiscard]] QUERN_PORTABLE Half scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE int code(int i) const { return codes[i]; }
};
static_assert(sizeof(Q4_2) == 10);

struct Q4_3 {
  using Codes = IntegerCodes</*bits=*/4>;
  using Groups = BlockOf<16>;
  QUERN_BLOCK_FORMAT(Q4_3, 1005);
  static QUERN_CONSTANT bool kHasOffset = true;

  Half d, m;
  PackedFields<4, 8> codes;

  [[nodiscard]] QUERN_PORTABLE Half scale() const { return d; }
  [[nodiscard]] QUERN_PORTABLE Half offset() const { return m; }
  [[nodiscard]] QUERN_PORTABLE int code(int i) const { return codes[i]; }
};
static_assert(sizeof(Q4_3) == 12);

}  // namespace quern
