// Bit fields that several formats share.
#pragma once

#include "formats/block.h"

namespace quern {

// Field i is in byte i % kBytes. The first kBytes fields take the lowest bits, the next the bits above, and so on.
template <int kBits, int kBytes>
struct BitPlanes {
  uint8_t bytes[kBytes];

  QUERN_PORTABLE int operator[](int i) const { return bytes[i % kBytes] >> (i / kBytes * kBits) & ((1 << kBits) - 1); }
};

// Bit i of a little-endian word.
struct Bits32 {
  uint8_t bytes[4];

  QUERN_PORTABLE int operator[](int i) const { return bytes[i / 8] >> (i % 8) & 1; }
};

// Eight 6-bit scales and eight 6-bit minimums. The last four of each borrow the top bits of the first four.
struct ScalesAndMinimums {
  uint8_t bytes[12];

  [[nodiscard]] QUERN_PORTABLE int scale(int group) const { return field(group, 0); }
  [[nodiscard]] QUERN_PORTABLE int minimum(int group) const { return field(group, 4); }

 private:
  [[nodiscard]] QUERN_PORTABLE int field(int group, int start) const {
    const int shared = bytes[start + group % 4];
    return group < 4 ? shared & 63 : (bytes[group + 4] >> start & 15) | (shared >> 6) << 4;
  }
};

}  // namespace quern
