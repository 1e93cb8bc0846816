// The layout of 16 x 256 weights, derived from a format's description, and how a warp reads it as tensor-core
// fragments.
//
// Lane l holds both rows of pair l / 4, and the 32 columns from 32 * (l % 4) on in each slab. So its weights share
// few scales, and no two lanes decode the same one.
//
// Bit fields are kept in two parallel streams, the low and the high halves of a lane's words, so that one mask cuts
// out two of them. Such a code is already an f16, the subnormal code * 2^-24, and one multiply-add makes it a weight.
// For that, each row's scales are stored times a power of two, which PackedMatrix::pairs undoes.
#pragma once

#include "backends/cuda/primitives.cuh"

namespace quern::cuda {

// A tile is read in quarters of 64 columns, each of four 16 x 16 fragments.
constexpr int kTileQuarters = 4;
constexpr int kQuarterSteps = 4;
using QuarterFragments = uint32_t[kQuarterSteps][4];

template <class Block>
struct TileLayout {
  static constexpr int kCodeBits = Block::kCodeBits;
  // A pair's second row keeps its codes this many bits up, where they often lie already.
  static constexpr int kSecondRowShift = kLevelBits<Block> <= 5 ? kLevelBits<Block> : kLevelBits<Block> == 6 ? 4 : 0;

  // With two levels, lanes hold integer group scales and the row pairs hold f16 ones. With one, lanes hold f16.
  static constexpr bool kTwoLevels = Block::kGroupScaleBits > 0;
  static_assert(Block::kBlockWeights == (kTwoLevels ? kTileColumns : Block::kGroupWeights));
  // Where scale and offset are rounded products, the errors of both would be as large as the offset. Counting codes
  // from their middle keeps them as small as the weights.
  static constexpr bool kIsCentred = kTwoLevels && Block::kHasOffset;
  static constexpr int kMiddleCode = 1 << (kCodeBits - 1);
  static constexpr int kFactorKinds = Block::kHasOffset ? 2 : 1;
  static constexpr int kLaneGroups = 64 / Block::kGroupWeights;
  static constexpr int kFactorBits = kTwoLevels ? Block::kGroupScaleBits : 16;
  static constexpr int kFactorStreamBytes = divide_up(kLaneGroups * kFactorKinds * kFactorBits, 8);
  static constexpr int kFactorWords = kFactorStreamBytes / 2;

  // uint4 codes[kCodeBits][32], uint32 factors[kFactorWords][32], uint16 odd_bytes[32], uint32 pairs[kinds][8]
  static constexpr int kFactorsAt = kCodeBits * kWarpSize * 16;
  static constexpr int kOddBytesAt = kFactorsAt + kFactorWords * kWarpSize * 4;
  static constexpr int kPairsAt = kFactorsAt + kFactorStreamBytes * kWarpSize * 2;
  static constexpr int kBytes = kPairsAt + (kTwoLevels ? kFactorKinds * kTilePairs * 4 : 0);
};

// All float formats become this, since the tensor cores would round them to it anyway.
template <>
struct TileLayout<F16> {
  static constexpr int kCodeBits = 16;
  static constexpr bool kIsCentred = false;
  static constexpr int kBytes = kTileRows * kTileColumns * 2;
};

template <class Block>
using TileFormat = std::conditional_t<Block::kClass == CodeClass::kFloat, F16, Block>;

// Calls visit(std::type_identity<Block>{}) for the format of a tile.
template <class Visitor>
__device__ __forceinline__ void visit_tile_format(Format format, Visitor&& visit) {
  const auto attempt = [&]<class Block>(std::type_identity<Block> type) QUERN_INLINE {
    if constexpr (std::is_same_v<TileFormat<Block>, Block>) {
      if (format == Block::kFormat) return visit(type), true;
    }
    return false;
  };
  const bool known = [&]<class... Blocks>(FormatList<Blocks...>)
                         QUERN_INLINE { return (attempt(std::type_identity<Blocks>{}) || ...); }(AllFormats{});
  __builtin_assume(known);
}

// The column of a lane's weight, counted from 0 to 63.
__device__ inline int lane_column(int weight) {
  return weight / 32 * kSlabColumns + place_in_quad() * 32 + weight % 32;
}

// A field of both streams, each moved to start at bit `shift` of its half. word(i) gives the streams' words.
template <int kBits, class Words>
__device__ __forceinline__ uint32_t stream_field(Words word, int index, int shift = 0) {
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

// Word `index` of the streams of levels that a table format's streams of codes stand for.
template <class Block, class Words>
__device__ __forceinline__ uint32_t look_up_levels(Words word, int index) {
  constexpr uint32_t kLevels[] = {level_word<Block>(0), level_word<Block>(1), level_word<Block>(2),
                                  level_word<Block>(3)};
  // A permute picks from eight bytes, so each half of the table has one, and a third chooses between them.
  const uint32_t codes = __byte_perm(word(index / 2), 0, 0x3120);
  const uint32_t entries = (codes & 0x77777777) >> index % 2 * 16;
  const uint32_t choices = ((codes >> 1 & 0x44444444) | 0x32103210) >> index % 2 * 16;
  const auto permute = [](uint32_t a, uint32_t b, uint32_t selector) {
    uint32_t bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(a), "r"(b), "r"(selector));
    return bytes;
  };
  return permute(permute(kLevels[0], kLevels[1], entries), permute(kLevels[2], kLevels[3], entries), choices);
}

// A code as read in each row of a pair.
template <class Block>
__device__ half2 code_in_both_rows(int code) {
  const uint32_t sign = code < 0 ? 0x80008000 : 0, magnitude = abs(code);
  return as_half2(sign | magnitude | magnitude << (16 + TileLayout<Block>::kSecondRowShift));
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
    return __byte_perm(reinterpret_cast<const uint16_t*>(tile + Layout::kOddBytesAt)[lane_index()], 0, 0x4140);
  };
  const auto field = [&](int kind) {
    return stream_field<Layout::kFactorBits>(word, group * Layout::kFactorKinds + kind);
  };
  const half2* pairs = reinterpret_cast<const half2*>(tile + Layout::kPairsAt) + quad_index();

  static_assert(!Block::kHasOffset || Block::kCodeBias == 0);
  // The mantissa of 1024 counts in ones.
  const auto group_scale = [&] {
    return __hsub2(as_half2(field(0) | 0x64006400), __float2half2_rn(1024 + Block::kGroupScaleBias));
  };
  const half2 scale = Layout::kTwoLevels ? __hmul2(group_scale(), pairs[0]) : as_half2(field(0));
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

// Register r of a step holds row r % 2 of the lane's pair, and the lane's weights 4 * step + 2 * (r / 2) and the next.
template <class Block, int kQuarter, CentredOffsets kOffsets = CentredOffsets::kIncluded>
__device__ __forceinline__ void read_quarter(const std::byte* tile, QuarterFragments& fragments) {
  using Layout = TileLayout<Block>;
  constexpr int kFirstVector = kQuarter * Layout::kCodeBits / 4;
  constexpr int kVectors = divide_up((kQuarter + 1) * Layout::kCodeBits, 4) - kFirstVector;
  uint4 vectors[kVectors];
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    vectors[i] = reinterpret_cast<const uint4*>(tile)[(kFirstVector + i) * kWarpSize + lane_index()];
  }
  const auto word = [&](int index) { return word_of(vectors[index / 4 - kFirstVector], index % 4); };

  if constexpr (Block::kClass == CodeClass::kFloat) {
#pragma unroll
    for (int i = 0; i < 16; ++i) fragments[i / 4][i % 4] = word(kQuarter * 16 + i);
  } else {
    auto [scale, offset] = read_group_factors<Block>(tile, kQuarter * 16 / Block::kGroupWeights);
    if constexpr (Layout::kIsCentred && kOffsets == CentredOffsets::kLeftOut) {
      offset = __hmul2(scale, code_in_both_rows<Block>(-Layout::kMiddleCode));
    }
    const auto levels = [&](int index) {
      if constexpr (Block::kClass == CodeClass::kTable)
        return look_up_levels<Block>(word, index);
      else
        return word(index);
    };
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      half2 codes =
          as_half2(stream_field<kLevelBits<Block>>(levels, kQuarter * 16 + i, i % 2 * Layout::kSecondRowShift));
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
