// The layout of 16 x 256 weights, derived from a format's description.
//
// Lane l of a warp holds both rows of pair l / 4, and the 32 columns from 32 * (l % 4) on in each slab. So its weights
// share few scales, and no two lanes decode the same one.
//
// A level is cut out of its word as an f16, the subnormal level * 2^-24, and one multiply-add makes it a weight. For
// that, each row's scales are stored times a power of two, which PackedMatrix::pairs undoes.
#pragma once

#include <tuple>

#include "backends/cuda/primitives.cuh"

namespace quern::cuda {

// A tile is read in quarters, each of four 16 x 16 fragments. A lane has 16 weights of each row in a quarter.
constexpr int kTileQuarters = 4;
constexpr int kQuarterSteps = 4;
constexpr int kLaneWeights = 64;

// The column of a lane's weight.
__device__ inline int lane_column(int weight) {
  return weight / 32 * kSlabColumns + place_in_quad() * 32 + weight % 32;
}

// How a lane's codes are stored:
//
// - Floats and integers are in two parallel streams, the low and the high halves of its words, so that one mask cuts
//   out two neighbours. Fields go through a pair of neighbours in both rows, then the next pair.
// - Ternary codes are in the same order, five to a byte, and the streams are the even and the odd bytes.
// - A table format has a word for each run of eight weights. Run r of a quarter is in row r % 2.
// - A codebook format has a string of bits. For each quarter, it holds the flags and then the indexes of those runs.
template <class Block>
struct CodebookFields {
  // Nibble i has the flags of weight i in the four runs. Even flags are stored as running parities, the last of which
  // is always 0. Shared flags have a bit for each run, or for each row.
  static constexpr int kFlagBits =
      Block::kFlagWeights == 1 ? (Block::kHasEvenFlags ? 28 : 32) : (Block::kFlagWeights == 8 ? 4 : 2);
  static constexpr int kRunEntries = 8 / Block::Codebook::kEntryWeights;
  static constexpr int kQuarterBits = kFlagBits + 4 * kRunEntries * Block::Codebook::kIndexBits;
};

template <class Block>
constexpr int lane_code_bytes() {
  if constexpr (Block::kClass == CodeClass::kCodebook) {
    return divide_up(kTileQuarters * CodebookFields<Block>::kQuarterBits, 8);
  } else if constexpr (Block::kClass == CodeClass::kTernary) {
    return 2 * divide_up(kLaneWeights, 5);
  } else {
    return 2 * kLaneWeights * Block::kCodeBits / 8;
  }
}

// Where a byte lies in a tile, when each lane has kBytes. They come in pieces of 16 and then of 4, 2 and 1, and the
// warp's pieces are side by side.
template <int kBytes>
__device__ constexpr int piece_bytes(int byte) {
  return byte < kBytes / 16 * 16 ? 16 : byte < kBytes / 4 * 4 ? 4 : byte < kBytes / 2 * 2 ? 2 : 1;
}
template <int kBytes>
__device__ int lane_byte_offset(int byte) {
  const int size = piece_bytes<kBytes>(byte);
  return byte / size * size * kWarpSize + lane_index() * size + byte % size;
}

template <class Block>
struct TileLayout {
  static constexpr int kCodeBits = Block::kCodeBits;
  static constexpr int kCodeBytes = lane_code_bytes<Block>();

  // Each row of a pair has its levels this many bits up, where they often lie already.
  QUERN_PORTABLE static constexpr int row_shift(int second) {
    if (Block::kClass == CodeClass::kTernary) return 8;
    return second * (kLevelBits<Block> <= 5 ? kLevelBits<Block> : kLevelBits<Block> == 6 ? 4 : 0);
  }

  // With two levels, lanes hold integer group scales and the row pairs hold f16 ones. With one, lanes hold f16.
  static constexpr bool kTwoLevels = kScaleWeights<Block> == kTileColumns;
  static_assert(kTwoLevels || (kScaleWeights<Block> == Block::kGroupWeights && Block::kGroupScaleBits == 0));
  // Where scale and offset are rounded products, the errors of both would be as large as the offset. Counting codes
  // from their middle keeps them as small as the weights.
  static constexpr bool kIsCentred = kTwoLevels && Block::kHasOffset;
  static constexpr int kMiddleCode = 1 << (kCodeBits - 1);

  // A lane's factors are two streams too, one for each row. A scale of one byte needs only bits 7 to 14 of its f16.
  static constexpr int kFactorKinds = Block::kHasOffset ? 2 : 1;
  static constexpr int kFactorShift = !kTwoLevels && sizeof(ScaleOf<Block>) == 1 ? 7 : 0;
  static constexpr int kFactorBits = kTwoLevels ? Block::kGroupScaleBits : kFactorShift > 0 ? 8 : 16;
  static constexpr int kFactorStreamBytes =
      divide_up(kLaneWeights / Block::kGroupWeights * kFactorKinds * kFactorBits, 8);
  static constexpr int kFactorWords = kFactorStreamBytes / 2;

  // The codes, uint32 factors[kFactorWords][32], uint16 odd_bytes[32], uint32 pairs[kinds][8]
  static constexpr int kFactorsAt = kCodeBytes * kWarpSize;
  static constexpr int kOddBytesAt = kFactorsAt + kFactorWords * kWarpSize * 4;
  static constexpr int kPairsAt = kFactorsAt + kFactorStreamBytes * kWarpSize * 2;
  static constexpr int kBytes = kPairsAt + (kTwoLevels ? kFactorKinds * kTilePairs * 4 : 0);
};

// All float formats become this, since the tensor cores would round them to it anyway.
template <>
struct TileLayout<F16> {
  static constexpr int kCodeBits = 16;
  static constexpr int kCodeBytes = 2 * kLaneWeights * 2;
  static constexpr bool kIsCentred = false;
  static constexpr int kBytes = kCodeBytes * kWarpSize;
};

template <class Block>
using TileFormat = std::conditional_t<Block::kClass == CodeClass::kFloat, F16, Block>;

// A format's place in AllFormats.
template <class Block, class... Blocks>
constexpr int place_of(FormatList<Blocks...> /*list*/) {
  int place = 0;
  for (constexpr bool kIsBlock[] = {std::is_same_v<Block, Blocks>...}; !kIsBlock[place];) ++place;
  return place;
}

// Halving the list takes fewer branches than going through it, and each is on a decoded token's critical path.
template <int kFirst, int kEnd, class... Blocks, class Visitor>
__device__ __forceinline__ void visit_among(FormatList<Blocks...> list, int place, Visitor&& visit) {
  if constexpr (kEnd - kFirst > 1) {
    constexpr int kMiddle = (kFirst + kEnd) / 2;
    place < kMiddle ? visit_among<kFirst, kMiddle>(list, place, visit) : visit_among<kMiddle, kEnd>(list, place, visit);
  } else {
    using Block = std::tuple_element_t<kFirst, std::tuple<Blocks...>>;
    if constexpr (std::is_same_v<TileFormat<Block>, Block>)
      visit(std::type_identity<Block>{});
    else
      __builtin_unreachable();
  }
}

// Calls visit(std::type_identity<Block>{}) for a MatrixPart::format.
template <class Visitor>
__device__ __forceinline__ void visit_tile_format(int format, Visitor&& visit) {
  [&]<class... Blocks>(FormatList<Blocks...> list)
      QUERN_INLINE { visit_among<0, sizeof...(Blocks)>(list, format, visit); }(AllFormats{});
}

}  // namespace quern::cuda
