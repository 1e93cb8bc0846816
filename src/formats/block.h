// What every format header builds on. These headers compile as C++ and as CUDA.
//
// A quantized format is a struct with the layout of one block in the file. Weight i of a block, in group
// g = i / kGroupWeights, is
//
//   (scale() * group_scale(g)) * (level(code(i)) - kCodeBias) + offset() * group_offset(g)
//
// Kernels see a format only through these members, and repack its bits as they like.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define QUERN_PORTABLE __host__ __device__ inline
#else
#define QUERN_PORTABLE inline
#endif

namespace quern {

// A format's value is its GGUF type id.
enum class Format : uint32_t {};

// How a kernel turns a stored code into a number. Kernels are written per class, not per format.
enum class CodeClass {
  kFloat,    // one weight a block, read with value()
  kInteger,  // an unsigned code of kCodeBits, which is its own level
  kTable,    // a code of 4 bits, whose level is an unsigned byte
};

QUERN_PORTABLE float float_from_bits(uint32_t bits) {
  float value = 0;
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

// IEEE binary16.
struct Half {
  uint16_t bits;

  [[nodiscard]] QUERN_PORTABLE float value() const {
    const uint32_t sign = (bits & 0x8000U) << 16;
    const uint32_t magnitude = bits & 0x7fffU;
    if (magnitude >= 0x7c00) return float_from_bits(sign | 0x7f800000U | magnitude << 13);
    if (magnitude >= 0x400) return float_from_bits(sign | ((magnitude << 13) + (112U << 23)));
    return static_cast<float>(magnitude) * (sign != 0 ? -0x1p-24F : 0x1p-24F);
  }
  [[nodiscard]] QUERN_PORTABLE Half negated() const { return {static_cast<uint16_t>(bits ^ 0x8000U)}; }
};

struct FloatFormat {
  static constexpr CodeClass kClass = CodeClass::kFloat;
  static constexpr int kBlockWeights = 1;
};

// Defaults for a format whose block is a single group of 32 with a scale and no offset.
struct IntegerFormat {
  static constexpr CodeClass kClass = CodeClass::kInteger;
  static constexpr int kBlockWeights = 32;
  static constexpr int kGroupWeights = 32;
  static constexpr int kCodeBias = 0;
  static constexpr bool kHasOffset = false;
  // group_scale(g) + kGroupScaleBias and group_offset(g) are unsigned numbers of this many bits.
  static constexpr int kGroupScaleBits = 0;
  static constexpr int kGroupScaleBias = 0;

  QUERN_PORTABLE static constexpr int level(int code) { return code; }
  QUERN_PORTABLE static Half offset() { return {0}; }
  QUERN_PORTABLE static int group_scale(int /*group*/) { return 1; }
  QUERN_PORTABLE static int group_offset(int /*group*/) { return 1; }
};

template <class Block>
constexpr int kLevelBits = Block::kClass == CodeClass::kTable ? 8 : Block::kCodeBits;

// The levels of codes 4 * index to 4 * index + 3, as the bytes of a little-endian word.
template <class Block>
QUERN_PORTABLE constexpr uint32_t level_word(int index) {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) word |= static_cast<uint32_t>(Block::level(4 * index + i)) << 8 * i;
  return word;
}

// Weight i of a block, rounded as the format's definition rounds it.
template <class Block>
QUERN_PORTABLE float weight_of(const Block& block, int i) {
  if constexpr (Block::kClass == CodeClass::kFloat) {
    return block.value();
  } else {
    const int group = i / Block::kGroupWeights;
    const float scale = block.scale().value() * static_cast<float>(block.group_scale(group));
    const float scaled = scale * static_cast<float>(Block::level(block.code(i)) - Block::kCodeBias);
    if constexpr (!Block::kHasOffset) return scaled;
    return scaled + block.offset().value() * static_cast<float>(block.group_offset(group));
  }
}

}  // namespace quern
