// What every format header builds on. These headers compile as C++, as CUDA and as Metal (portable.h).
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

// Names the format whose struct this is in. Ids from 1000 on are Quern's own, and not GGUF's.
#ifdef __METAL_VERSION__
#define QUERN_NAME_FORMAT(name, id)
#else
#include "quern/format.h"

#define QUERN_NAME_FORMAT(name, id)           \
  static constexpr Format kFormat{id};        \
  static constexpr const char* kName = #name; \
  static constexpr bool kIsInGguf = (id) < 1000;
#endif

// These two do what a base class would, which Metal doesn't have.
#define QUERN_FLOAT_FORMAT(name, id)                          \
  QUERN_NAME_FORMAT(name, id)                                 \
  static QUERN_CONSTANT CodeClass kClass = CodeClass::kFloat; \
  static QUERN_CONSTANT int kBlockWeights = 1

// Takes in the members of the struct's `Codes` and `Groups`, and adds defaults. Those are templates, so that the
// struct's own functions win over them.
#define QUERN_BLOCK_FORMAT(name, id)                                                 \
  QUERN_NAME_FORMAT(name, id)                                                        \
  QUERN_PORTABLE static constexpr int level(int code) { return Codes::level(code); } \
  template <int = 0>                                                                 \
  QUERN_PORTABLE static Half offset() {                                              \
    return {0};                                                                      \
  }                                                                                  \
  template <int = 0>                                                                 \
  QUERN_PORTABLE static int group_scale(int /*group*/) {                             \
    return 1;                                                                        \
  }                                                                                  \
  template <int = 0>                                                                 \
  QUERN_PORTABLE static int group_offset(int /*group*/) {                            \
    return 1;                                                                        \
  }                                                                                  \
  static QUERN_CONSTANT CodeClass kClass = Codes::kClass;                            \
  static QUERN_CONSTANT int kCodeBits = Codes::kBits;                                \
  static QUERN_CONSTANT int kCodeBias = Codes::kBias;                                \
  static QUERN_CONSTANT float kUnit = Codes::kUnit;                                  \
  static QUERN_CONSTANT int kBlockWeights = Groups::kBlockWeights;                   \
  static QUERN_CONSTANT int kGroupWeights = Groups::kGroupWeights;                   \
  static QUERN_CONSTANT int kGroupScaleBits = Groups::kScaleBits;                    \
  static QUERN_CONSTANT int kGroupScaleBias = Groups::kScaleBias;                    \
  static QUERN_CONSTANT int kGroupScaleStep = Groups::kScaleStep

namespace quern {

// How a kernel turns what is stored into a number. Kernels are written per class, not per format.
enum class CodeClass {
  kFloat,     // one weight a block, a kType, read with value()
  kInteger,   // an unsigned code of kCodeBits, which is its own level
  kTernary,   // the same, but below 3, so that five fit a byte
  kTable,     // a code of 4 bits, whose level is an unsigned byte
  kCodebook,  // the same of kCodeBits, put together from a flag and a codebook's entry
};

// A format's `Codes`. Other kinds have the same members.
template <int kWidth, int kZero = 0, CodeClass kKind = CodeClass::kInteger>
struct IntegerCodes {
  static QUERN_CONSTANT CodeClass kClass = kKind;
  static QUERN_CONSTANT int kBits = kWidth;
  static QUERN_CONSTANT int kBias = kZero;  // a power of two, or 0
  static QUERN_CONSTANT float kUnit = 1;    // a power of two

  QUERN_PORTABLE static constexpr int level(int code) { return code; }
};

// Codes from a codebook of magnitudes, whose flags are signs.
//
// Instead of code(i), a format with a codebook has index(e), which picks the entry of Codebook::entries() for the e-th
// run of Codebook::kEntryWeights, and flag(i). An entry has a nibble for each weight, with all but the top bit of its
// code. kFlagWeights neighbours share a flag. With kHasEvenFlags, an even number of each eight are set, so seven tell
// all.
template <class Codebook, int kWidth, int kZero, int kUnitsInOne>
struct SignedCodes {
  static QUERN_CONSTANT CodeClass kClass = CodeClass::kCodebook;
  static QUERN_CONSTANT int kBits = kWidth;
  static QUERN_CONSTANT int kBias = kZero;
  static QUERN_CONSTANT float kUnit = 1.0F / kUnitsInOne;

  QUERN_PORTABLE static constexpr int level(int code) {
    constexpr int kSign = 1 << (kBits - 1);
    return code < kSign ? kBias + Codebook::value(code) : kBias - Codebook::value(code - kSign);
  }
};

// A format's `Groups`. Both (group_scale(g) + kBias) / kStep and group_offset(g) are unsigned numbers of kBits.
template <int kBlock, int kGroup = kBlock, int kBits = 0, int kBias = 0, int kStep = 1>
struct BlockOf {
  static QUERN_CONSTANT int kBlockWeights = kBlock;
  static QUERN_CONSTANT int kGroupWeights = kGroup;
  static QUERN_CONSTANT int kScaleBits = kBits;
  static QUERN_CONSTANT int kScaleBias = kBias;
  static QUERN_CONSTANT int kScaleStep = kStep;
};

// Groups whose scales are odd numbers.
template <int kGroup, int kBits>
using OddGroupsOf = BlockOf<256, kGroup, kBits, -1, 2>;

template <class Block>
QUERN_CONSTANT bool kHasLevelTable = Block::kClass == CodeClass::kTable || Block::kClass == CodeClass::kCodebook;

template <class Block>
QUERN_CONSTANT int kLevelBits = kHasLevelTable<Block> ? 8 : Block::kCodeBits;

template <class Block, class = void>
QUERN_CONSTANT bool kHasFloatGroupScales = false;
template <class Block>
QUERN_CONSTANT bool kHasFloatGroupScales<Block, decltype(void(Block{}.scale(0)))> = true;

// How many weights share a float scale.
template <class Block>
QUERN_CONSTANT int kScaleWeights = kHasFloatGroupScales<Block> ? Block::kGroupWeights : Block::kBlockWeights;

template <class Block>
QUERN_PORTABLE auto scale_of(const QUERN_THREAD Block& block, int group) {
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
QUERN_PORTABLE int group_scale_field(const QUERN_THREAD Block& block, int group) {
  return (block.group_scale(group) + Block::kGroupScaleBias) / Block::kGroupScaleStep;
}

template <class Block>
QUERN_PORTABLE int code_of(const QUERN_THREAD Block& block, int i) {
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
  QUERN_PORTABLE GroupScaling(const QUERN_THREAD Block& block, int group)
      : scale(scale_of(block, group).value() * Block::kUnit * static_cast<float>(block.group_scale(group))),
        offset(block.offset().value() * static_cast<float>(block.group_offset(group))) {}

  // Of a level from which kCodeBias has been taken.
  [[nodiscard]] QUERN_PORTABLE float weight(float level) const {
    if constexpr (!Block::kHasOffset) return scale * level;
#ifdef __CUDA_ARCH__
    return __fmul_rn(scale, level) + offset;  // a fused multiply-add would round differently
#elif defined(__METAL_VERSION__)
    return metal::fma(scale, level, 0.0F) + offset;
#else
    return scale * level + offset;
#endif
  }
};

template <class Block>
QUERN_PORTABLE float weight_of(const QUERN_THREAD Block& block, int i) {
  if constexpr (Block::kClass == CodeClass::kFloat) {
    return block.value();
  } else {
    const auto level = static_cast<float>(level_of<Block>(code_of(block, i)) - Block::kCodeBias);
    return GroupScaling<Block>(block, i / Block::kGroupWeights).weight(level);
  }
}

}  // namespace quern
