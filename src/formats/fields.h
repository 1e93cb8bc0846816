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

// Field i of a little-endian string of bits.
template <int kBits, int kBytes>
struct PackedFields {
  uint8_t bytes[kBytes];

  QUERN_PORTABLE int operator[](int i) const { return bytes[i * kBits / 8] >> (i * kBits % 8) & ((1 << kBits) - 1); }
};

// Laid out like BitPlanes. A byte is a fraction of 256, and its fields are its first digits in base 3.
template <int kBytes>
struct TritPlanes {
  uint8_t bytes[kBytes];

  QUERN_PORTABLE int operator[](int i) const {
    constexpr uint64_t kPowers = 0x51'1b'09'03'01;
    return (bytes[i % kBytes] * static_cast<int>(kPowers >> i / kBytes * 8 & 0xff) & 0xff) * 3 >> 8;
  }
};

// Sign i of eight, of which an even number are set and the first seven are stored.
QUERN_PORTABLE int even_sign(uint32_t seven, int i) {
#ifdef __CUDA_ARCH__
  const uint32_t count = __popc(seven);
#elif defined(__METAL_VERSION__)
  const uint32_t count = metal::popcount(seven);
#else
  const uint32_t count = __builtin_parity(seven);
#endif
  return static_cast<int>((seven | count << 7) >> i & 1);
}

// Four times seven such signs, and a 4-bit scale.
struct SignsAndScale {
  uint16_t low, high;

  [[nodiscard]] QUERN_PORTABLE int scale() const { return high >> 12; }
  [[nodiscard]] QUERN_PORTABLE int sign(int i) const {
    return even_sign((low | uint32_t{high} << 16) >> i / 8 * 7 & 0x7f, i % 8);
  }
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
