// How a warp reads a tile (layout.cuh) as tensor-core fragments.
#pragma once

#include <algorithm>

#include "backends/cuda/tiles/layout.cuh"

namespace quern::cuda {

// Register r of a step holds row r % 2 of the lane's pair, and the lane's weights 4 * step + 2 * (r / 2) and the next.
using QuarterFragments = uint32_t[kQuarterSteps][4];

struct Tile {
  const std::byte* bytes;
  const std::byte* codebook;  // the format's, if it has one
};

// Puts a matrix's codebooks where look-ups are quick. The block must then synchronize.
__device__ inline void copy_codebooks(Codebooks codebooks, std::byte* shared) {
  for (int i = threadIdx.x; i < codebooks.bytes / 16; i += blockDim.x) {
    reinterpret_cast<uint4*>(shared)[i] = __ldg(reinterpret_cast<const uint4*>(codebooks.data) + i);
  }
}

// The words of a lane's codes that one quarter needs.
template <int kBytes, int kQuarter>
class CodeWords {
 public:
  __device__ __forceinline__ explicit CodeWords(const std::byte* tile) : tile_(tile) {
#pragma unroll
    for (int i = 0; i < kEnd - kFirst; ++i) vectors_[i] = piece<uint4>(16 * (kFirst + i));
  }

  __device__ __forceinline__ uint32_t operator()(int index) const {
    if (index < kBytes / 16 * 4) return word_of(vectors_[index / 4 - kFirst], index % 4);
    if (index < kBytes / 4) return piece<uint32_t>(4 * index);
    static_assert(kBytes % 4 != 1);
    return piece<uint16_t>(4 * index) | (kBytes % 4 == 3 ? piece<uint8_t>(4 * index + 2) << 16 : 0);
  }

 private:
  static constexpr int kFirst = kQuarter * kBytes / kTileQuarters / 16;
  static constexpr int kEnd = std::min(kBytes / 16, divide_up((kQuarter + 1) * kBytes, kTileQuarters * 16));

  template <class Piece>
  __device__ Piece piece(int byte) const {
    return *reinterpret_cast<const Piece*>(tile_ + lane_byte_offset<kBytes>(byte));
  }

  const std::byte* tile_;
  uint4 vectors_[std::max(1, kEnd - kFirst)];
};

// Bytes 2 * which and the next, each in a half of its own.
__device__ inline uint32_t spread_bytes(uint32_t word, int which) {
  return __byte_perm(word, 0, which == 0 ? 0x4140 : 0x4342);
}

// A field of both streams, each moved to start at bit `shift` of its half. word(i) gives the streams' words.
template <int kBits, class Words>
__device__ __forceinline__ uint32_t stream_field(const Words& word, int index, int shift = 0) {
  const int first = index * kBits / 16;
  int start = index * kBits % 16;
  uint32_t window = word(first);
  if (start + kBits > 16) {
    window = __byte_perm(window, word(first + 1), 0x6341);
    start -= 8;
  }
  if (kBits == 8 && start == 8 && shift == 0) return __byte_perm(window, 0, 0x4341);
  const uint32_t moved = start >= shift ? window >> (start - shift) : window << (shift - start);
  return moved & (((1U << kBits) - 1) << shift) * 0x10001U;
}

// Integer instructions are what limits the table formats. Left to itself, the compiler splits masks into more of them.
template <class Function>
__device__ __forceinline__ uint32_t one_logic_step(uint32_t a, uint32_t b, uint32_t c, Function function) {
  constexpr uint32_t kTruthTable = function(0xf0, 0xcc, 0xaa) & 0xff;
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, %4;" : "=r"(result) : "r"(a), "r"(b), "r"(c), "n"(kTruthTable));
  return result;
}

// A field of a plain string of bits, moved to start at bit `shift`. The other bits are anything.
template <class Words>
__device__ __forceinline__ uint32_t string_bits(const Words& word, int start, int bits, int shift = 0) {
  const int first = start / 32, within = start % 32;
  if (within + bits > 32) return __funnelshift_r(word(first), word(first + 1), within - shift);
  return within >= shift ? word(first) >> (within - shift) : word(first) << (shift - within);
}

// The same alone. Its shift comes last, where it can join an addition.
template <class Words>
__device__ __forceinline__ uint32_t string_field(const Words& word, int start, int bits, int shift) {
  const int within = start % 32 + bits > 32 ? 0 : start % 32;
  const uint32_t field = one_logic_step(string_bits(word, start, bits, within), ((1U << bits) - 1) << within, 0,
                                        [](int a, int b, int) { return a & b; });
  return within >= shift ? field >> (within - shift) : field << (shift - within);
}

// Field `index` of both ternary streams, at bit 8.
template <class Words>
__device__ __forceinline__ uint32_t ternary_field(const Words& word, int index) {
  uint32_t fractions = spread_bytes(word(index / 10), index / 5 % 2);
#pragma unroll
  for (int digit = 0; digit < 4; ++digit) {
    if (digit < index % 5) fractions = fractions * 3 & 0x00ff00ff;
  }
  return fractions * 3 & 0x03000300;
}

// The codes of one run of a quarter, a nibble each.
template <class Block, class Words>
__device__ __forceinline__ uint32_t run_codes(const Words& word, const std::byte* codebook, int quarter, int run) {
  if constexpr (Block::kClass == CodeClass::kTable) {
    return word(4 * quarter + run);
  } else {
    using Fields = CodebookFields<Block>;
    using Entry = Block::Codebook::Entry;
    constexpr int kIndexBits = Block::Codebook::kIndexBits, kFlagBit = Block::kCodeBits - 1;
    const int start = quarter * Fields::kQuarterBits;
    uint32_t entries = 0;
#pragma unroll
    for (int i = 0; i < Fields::kRunEntries; ++i) {
      const int index_start = start + Fields::kFlagBits + (run * Fields::kRunEntries + i) * kIndexBits;
      const uint32_t offset = string_field(word, index_start, kIndexBits, sizeof(Entry) / 2);
      entries += uint32_t{*reinterpret_cast<const Entry*>(codebook + offset)} << 16 * i;
    }
    uint32_t flags;
    if constexpr (Block::kFlagWeights == 1) {
      flags = string_bits(word, start, Fields::kFlagBits);
      if (Block::kHasEvenFlags)
        flags = one_logic_step(flags, 0x0fffffff, flags << 4, [](int a, int b, int c) { return (a & b) ^ c; });
      flags = run <= kFlagBit ? flags << (kFlagBit - run) : flags >> (run - kFlagBit);
    } else {
      flags = static_cast<int>(string_bits(word, start + run % Fields::kFlagBits, 1, 31)) >> 31;
    }
    return one_logic_step(flags, 0x11111111U << kFlagBit, entries, [](int a, int b, int c) { return (a & b) | c; });
  }
}

// The levels of four codes from nibble 4 * which on, as bytes.
template <class Block>
__device__ __forceinline__ uint32_t look_up_levels(uint32_t codes, int which, uint32_t zero) {
  // It picks from eight bytes. If a nibble's top bit is set, it gives 0 for a byte below 128.
  const auto permute = [&](uint32_t a, uint32_t b, uint32_t selectors) {
    // Three bits in each nibble make a finite f16, which the idler float unit can move.
    if (which == 1)
      selectors =
          Block::kCodeBits == 3 ? as_bits(__hadd2(__high2half2(as_half2(selectors)), half2{})) : selectors >> 16;
    uint32_t bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(a + zero), "r"(b), "r"(selectors));
    return bytes;
  };
  constexpr uint32_t kLevels[] = {level_word<Block>(0), level_word<Block>(1), level_word<Block>(2),
                                  level_word<Block>(3)};
  if constexpr (Block::kCodeBits == 3) {
    return permute(kLevels[0], kLevels[1], codes);
  } else if constexpr (((kLevels[0] | kLevels[1] | kLevels[2] | kLevels[3]) & 0x80808080) == 0) {
    return permute(kLevels[0], kLevels[1], codes) + permute(kLevels[2], kLevels[3], codes ^ 0x88888888);
  } else {
    static_assert(Block::kCodeBias == 128 && ((kLevels[0] | kLevels[1] | ~kLevels[2] | ~kLevels[3]) & 0x80808080) == 0,
                  "a table of large levels has those below the bias first");
    return 0x80808080 - permute(0x80808080 - kLevels[0], 0x80808080 - kLevels[1], codes) +
           permute(kLevels[2] - 0x80808080, kLevels[3] - 0x80808080, codes ^ 0x88888888);
  }
}

// The levels that go into register i of a quarter's fragments.
template <class Block, class Words>
__device__ __forceinline__ uint32_t read_levels(const Words& word, const std::byte* codebook, int quarter, int i) {
  if constexpr (kHasLevelTable<Block>) {
    // The compiler can't tell that this is 0. It would put a known table in a register anew for each use, and keep all
    // formats' tables for the whole kernel if they didn't depend on the matrix.
    const uint32_t zero = threadIdx.y & reinterpret_cast<uintptr_t>(codebook);
    const uint32_t codes = run_codes<Block>(word, codebook, quarter, i / 8 * 2 + i % 2);
    return spread_bytes(look_up_levels<Block>(codes, i / 4 % 2, zero), i / 2 % 2);
  } else if constexpr (Block::kClass == CodeClass::kTernary) {
    return ternary_field(word, quarter * 16 + i);
  } else {
    return stream_field<Block::kCodeBits>(word, quarter * 16 + i, TileLayout<Block>::row_shift(i % 2));
  }
}

// A code as read in each row of a pair.
template <class Block>
__device__ half2 code_in_both_rows(int code) {
  const uint32_t sign = code < 0 ? 0x80008000 : 0, magnitude = abs(code);
  return as_half2(sign | magnitude << TileLayout<Block>::row_shift(0) |
                  magnitude << (16 + TileLayout<Block>::row_shift(1)));
}

// For both rows of a lane's pair: weight = subnormal code * scale + offset.
struct GroupFactors {
  half2 scale, offset;
};

template <class Block>
__device__ __forceinline__ GroupFactors read_group_factors(const std::byte* tile, int group) {
  using Layout = TileLayout<Block>;
  const auto word = [&](int index) {
    if (index < Layout::kFactorWords) {
      return reinterpret_cast<const uint32_t*>(tile + Layout::kFactorsAt)[index * kWarpSize + lane_index()];
    }
    return spread_bytes(reinterpret_cast<const uint16_t*>(tile + Layout::kOddBytesAt)[lane_index()], 0);
  };
  const auto field = [&](int kind) {
    return stream_field<Layout::kFactorBits>(word, group * Layout::kFactorKinds + kind, Layout::kFactorShift);
  };
  const half2* pairs = reinterpret_cast<const half2*>(tile + Layout::kPairsAt) + quad_index();

  static_assert(!Block::kHasOffset || Block::kCodeBias == 0);
  // The mantissa of 1024 counts in ones.
  const auto group_scale = [&] {
    constexpr int kStep = Block::kGroupScaleStep;
    return __hfma2(as_half2(field(0) + 0x64006400), __float2half2_rn(kStep),
                   __float2half2_rn(-1024 * kStep - Block::kGroupScaleBias));
  };
  const half2 scale = Layout::kFactorBits == 0 ? pairs[0]
                      : Layout::kTwoLevels     ? __hmul2(group_scale(), pairs[0])
                                               : as_half2(field(0));
  if constexpr (Layout::kIsCentred) {
    // The two products nearly cancel, so what rounding takes from the first is added back.
    const half2 rounded = __hmul2_rn(as_half2(field(1)), pairs[kTilePairs]);
    const half2 lost = __hfma2(as_half2(field(1)), pairs[kTilePairs], __hneg2(rounded));
    const half2 middle = __hmul2(group_scale(), code_in_both_rows<Block>(Layout::kMiddleCode));
    return {scale, __hadd2(__hfma2(middle, pairs[0], rounded), lost)};
  } else if constexpr (Block::kHasOffset) {
    return {scale, as_half2(field(1))};
  } else {
    return {scale, __hmul2(scale, code_in_both_rows<Block>(-Block::kCodeBias))};
  }
}

// A centred format's offsets cost an addition for each weight, unless the reader applies them to sums of its inputs.
enum class CentredOffsets { kIncluded, kLeftOut };

template <class Block, int kQuarter, CentredOffsets kOffsets = CentredOffsets::kIncluded>
__device__ __forceinline__ void read_quarter(Tile tile, QuarterFragments& fragments) {
  using Layout = TileLayout<Block>;
  const CodeWords<Layout::kCodeBytes, kQuarter> word(tile.bytes);
  if constexpr (Block::kClass == CodeClass::kFloat) {
#pragma unroll
    for (int i = 0; i < 16; ++i) fragments[i / 4][i % 4] = word(kQuarter * 16 + i);
  } else {
    auto [scale, offset] = read_group_factors<Block>(tile.bytes, kQuarter * 16 / Block::kGroupWeights);
    if constexpr (Layout::kIsCentred && kOffsets == CentredOffsets::kLeftOut) {
      offset = __hmul2(scale, code_in_both_rows<Block>(-Layout::kMiddleCode));
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      half2 codes = as_half2(read_levels<Block>(word, tile.codebook, kQuarter, i));
      if constexpr (Layout::kIsCentred && kOffsets == CentredOffsets::kIncluded) {
        const half2 middle = code_in_both_rows<Block>(Layout::kMiddleCode);
        codes = __hsub2(codes, i % 2 == 0 ? __low2half2(middle) : __high2half2(middle));
      }
      fragments[i / 4][i % 4] = as_bits(i % 2 == 0 ? __hfma2(codes, __low2half2(scale), __low2half2(offset))
                                                   : __hfma2(codes, __high2half2(scale), __high2half2(offset)));
    }
  }
}

// The offsets that were left out, as a fragment that multiplies the means of the lane's inputs in each quarter.
template <class Block>
__device__ __forceinline__ void read_centred_offsets(const std::byte* tile, uint32_t (&fragment)[4]) {
  const auto total = [&](int quarter) {
    return __hmul2(read_group_factors<Block>(tile, quarter * 16 / Block::kGroupWeights).offset, __float2half2_rn(16));
  };
#pragma unroll
  for (int slab = 0; slab < 2; ++slab) {
    fragment[2 * slab] = as_bits(__lows2half2(total(2 * slab), total(2 * slab + 1)));
    fragment[2 * slab + 1] = as_bits(__highs2half2(total(2 * slab), total(2 * slab + 1)));
  }
}

}  // namespace quern::cuda
