// What every format header builds on. These headers compile as C++ and as CUDA.
//
// A quantized format is a struct with the layout of one block in the file. Weight i of a block, in group
// g = i / kGroupWeights, is
//
//   (scale() * kUnit * group_scale(g)) * (level(code(i)) - kCodeBias) + offset() * group_offset(g)
//
// A block whose groups have float scales of their own has scale(g) instead of scale().
//
// Kernels see a format only through these members, and repack its bits as they like.
#pragma once

#include "formats/scales.h"
#include "quern/format.h"

namespace quern {

// How a kernel turns what is stored into a number. Kernels are written per class, not per format.
enum class CodeClass {
  kFloat,     // one weight a block, a kType, read with value()
  kInteger,   // an unsigned code of kCodeBits, which is its own level
  kTernary,   // the same, but below 3, so that five fit a byte
  kTable,     // a code of 4 bits, whose level is an unsigned byte
  kCodebook,  // the same of kCodeBits, put together from a flag and a codebook's entry
};

struct FloatFormat {
  static constexpr CodeClass kClass = CodeClass::kFloat;
  static constexpr bool kIsInGguf = true;
  static constexpr int kBlockWeights = 1;
};

// Defaults for a format whose block is a single group of 32 with a scale and no offset.
struct IntegerFormat {
  static constexpr CodeClass kClass = CodeClass::kInteger;
  static constexpr bool kIsInGguf = true;
  static constexpr int kBlockWeights = 32;
  static constexpr int kGroupWeights = 32;
  static constexpr int kCodeBias = 0;  // a power of two, or 0
  static constexpr float kUnit = 1;    // a power of two
  static constexpr bool kHasOffset = false;
  // (group_scale(g) + kGroupScaleBias) / kGroupScaleStep and group_offset(g) are unsigned numbers of this many bits.
  static constexpr int kGroupScaleBits = 0;
  static constexpr int kGroupScaleBias = 0;
  static constexpr int kGroupScaleStep = 1;

  QUERN_PORTABLE static constexpr int level(int code) { return code; }
  QUERN_PORTABLE static Half offset() { return {0}; }
  QUERN_PORTABLE static int group_scale(int /*group*/) { return 1; }
  QUERN_PORTABLE static int group_offset(int /*group*/) { return 1; }
};

// Instead of code(i), such a format has index(e), which picks the entry of Codebook::entries() for the e-th run of
// Codebook::kEntryWeights, and flag(i). An entry has a nibble for each weight, with all but the top bit of its code.
struct CodebookFormat : IntegerFormat {
  static constexpr CodeClass kClass = CodeClass::kCodebook;
  static constexpr int kBlockWeights = 256;
  static constexpr int kGroupScaleBias = -1;
  static constexpr int kGroupScaleStep = 2;
  static constexpr int kFlagWeights = 1;        // how many neighbours share a flag
  static constexpr bool kHasEvenFlags = false;  // an even number of each eight are set, so seven tell all
};

// A codebook of magnitudes, whose flags are signs.
template <class Entries, int kBits, int kBias>
struct SignedCodebookFormat : CodebookFormat {
  using Codebook = Entries;
  static constexpr int kCodeBits = kBits;
  static constexpr int kCodeBias = kBias;
  static constexpr int kGroupScaleBits = 4;

  QUERN_PORTABLE static constexpr int level(int code) {
    constexpr int kSign = 1 << (kBits - 1);
    return code < kSign ? kBias + Codebook::value(code) : kBias - Codebook::value(code - kSign);
  }
};

template <class Block>
constexpr bool kHasLevelTable = Block::kClass == CodeClass::kTable || Block::kClass == CodeClass::kCodebook;

template <class Block>
constexpr int kLevelBits = kHasLevelTable<Block> ? 8 : Block::kCodeBits;

template <class Block>
constexpr bool kHasFloatGroupScales = requires(Block block) {
  block.scale(0);
};

// How many weights share a float scale.
template <class Block>
constexpr int kScaleWeights = kHasFloatGroupScales<Block> ? Block::kGroupWeights : Block::kBlockWeights;

template <class Block>
QUERN_PORTABLE auto scale_of(const Block& block, int group) {
  if constexpr (kHasFloatGroupScales<Block>) {
    return block.scale(group);
  } else {
    return block.scale();
  }
}

// One of the types of scales.h.
template <class Block>
using ScaleOf = decltype(scale_of(Block{}, 0));

// The unsigned number of kGroupScaleBits that stands for a group's scale.
template <class Block>
QUERN_PORTABLE int group_scale_field(const Block& block, int group) {
  return (block.group_scale(group) + Block::kGroupScaleBias) / Block::kGroupScaleStep;
}

template <class Block>
QUERN_PORTABLE int code_of(const Block& block, int i) {
  if constexpr (Block::kClass == CodeClass::kCodebook) {
    constexpr int kEntryWeights = Block::Codebook::kEntryWeights;
    const uint32_t entry = Block::Codebook::entries()[block.index(i / kEntryWeights)];
    return static_cast<int>(entry >> 4 * (i % kEntryWeights) & 15) | block.flag(i) << (Block::kCodeBits - 1);
  } else {
    return block.code(i);
  }
}

// The levels of codes 4 * index to 4 * index + 3, as the bytes of a little-endian word.
template <class Block>
QUERN_PORTABLE constexpr uint32_t level_word(int index) {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) {
    word |= static_cast<uint32_t>(Block::level((4 * index + i) % (1 << Block::kCodeBits))) << 8 * i;
  }
  return word;
}

// Block::level(), without the array that a GPU would keep in memory.
template <class Block>
QUERN_PORTABLE int level_of(int code) {
  if constexpr (kHasLevelTable<Block>) {
    constexpr uint64_t kLow = level_word<Block>(0) | uint64_t{level_word<Block>(1)} << 32;
    constexpr uint64_t kHigh = level_word<Block>(2) | uint64_t{level_word<Block>(3)} << 32;
    return static_cast<int>((code < 8 ? kLow : kHigh) >> 8 * (code & 7) & 0xff);
  } else {
    return code;
  }
}

// What the weights of a group share, and the way to a weight, rounded as the format's definition rounds it.
template <class Block>
struct GroupScaling {
  float scale, offset;

  GroupScaling() = default;
  QUERN_PORTABLE GroupScaling(const Block& block, int group)
      : scale(scale_of(block, group).value() * Block::kUnit * static_cast<float>(block.group_scale(group))),
        offset(block.offset().value() * static_cast<float>(block.group_offset(group))) {}

  // Of a level from which kCodeBias has been taken.
  [[nodiscard]] QUERN_PORTABLE float weight(float level) const {
    if constexpr (!Block::kHasOffset) return scale * level;
#ifdef __CUDA_ARCH__
    return __fmul_rn(scale, level) + offset;  // a fused multiply-add would round differently
#else
    return scale * level + offset;
#endif
  }
};

template <class Block>
QUERN_PORTABLE float weight_of(const Block& block, int i) {
  if constexpr (Block::kClass == CodeClass::kFloat) {
    return block.value();
  } else {
    const auto level = static_cast<float>(level_of<Block>(code_of(block, i)) - Block::kCodeBias);
    return GroupScaling<Block>(block, i / Block::kGroupWeights).weight(level);
  }
}

}  // namespace quern
