// The number types in which blocks store their scales. A float holds each of them exactly.
#pragma once

#include "formats/portable.h"

namespace quern {

QUERN_PORTABLE float float_from_bits(uint32_t bits) {
#ifdef __METAL_VERSION__
  return as_type<float>(bits);
#else
  float value = 0;
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
#endif
}

// IEEE binary32.
struct Single {
  uint32_t bits;

  [[nodiscard]] QUERN_PORTABLE float value() const { return float_from_bits(bits); }
};

// IEEE binary16.
struct Half {
  uint16_t bits;

  [[nodiscard]] QUERN_PORTABLE float value() const {
#ifdef __CUDA_ARCH__
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits));
    return wide;
#elif defined(__METAL_VERSION__)
    return float(as_type<half>(bits));
#else
    const uint32_t sign = (bits & 0x8000U) << 16;
    const uint32_t magnitude = bits & 0x7fffU;
    if (magnitude >= 0x7c00) return float_from_bits(sign | 0x7f800000U | magnitude << 13);
    if (magnitude >= 0x400) return float_from_bits(sign | ((magnitude << 13) + (112U << 23)));
    return static_cast<float>(magnitude) * (sign != 0 ? -0x1p-24F : 0x1p-24F);
#endif
  }
  [[nodiscard]] QUERN_PORTABLE Half negated() const { return {static_cast<uint16_t>(bits ^ 0x8000U)}; }
};

// Scales of one byte are never negative and have at most three bits of mantissa. Both kinds are halved here, because
// the levels that they multiply are doubled to make them whole.

struct HalvedE8M0 {
  uint8_t bits;

  [[nodiscard]] QUERN_PORTABLE float value() const {
    return float_from_bits(bits >= 2 ? (bits - 1U) << 23 : 1U << (21 + bits));
  }
};

struct HalvedE4M3 {
  uint8_t bits;

  // GGUF reads the NaN pattern as 0, and ignores the sign bit.
  [[nodiscard]] QUERN_PORTABLE float value() const {
    return bits == 0x7f ? 0 : Half{static_cast<uint16_t>((bits & 0x7f) << 7)}.value() * 128;
  }
};

}  // namespace quern
