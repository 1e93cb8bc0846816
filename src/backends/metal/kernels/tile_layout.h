// How a format's matrices are packed. This compiles as C++ and as Metal.
//
// A slice is 32 columns of a row, as a string of bits: its codes, and then the scale and offset fields of its groups.
// A tile is four rows, which are the components of each vector that is loaded. It has these arrays, so that lanes with
// neighbouring slices read neighbouring memory:
//
//   uint4  words[kWords][slices]     the whole words of the strings
//   Scale4 scales[blocks][1 or 2]    the float scales and offsets
//   uchar4 bytes[kBytes][slices]     the rest of the strings
#pragma once

#include "backends/metal/kernels/arguments.h"
#include "formats/block.h"

namespace quern {
namespace msl {

QUERN_CONSTANT int kByteTrits = 5;

// The flags that each eight weights of a codebook format keep. Where more than eight share one, each slice keeps one.
template <class Block>
QUERN_CONSTANT int kRunFlags = Block::kHasEvenFlags ? 7 : 8 / Block::kFlagWeights;

template <class Block>
QUERN_CONSTANT int kIndexesBits = (kSliceColumns / Block::Codebook::kEntryWeights) * Block::Codebook::kIndexBits;

template <class Block>
QUERN_CONSTANT int kGroupFields = Block::kHasOffset ? 2 : 1;

template <class Block>
QUERN_PORTABLE constexpr int codes_bits() {
  if constexpr (Block::kClass == CodeClass::kFloat) {
    return kSliceColumns * 8 * sizeof(Block);
  } else if constexpr (Block::kClass == CodeClass::kTernary) {
    return 8 * divide_up(kSliceColumns, kByteTrits);
  } else if constexpr (Block::kClass == CodeClass::kCodebook) {
    return kIndexesBits<Block> + (kRunFlags<Block> > 0 ? 4 * kRunFlags<Block> : 1);
  } else {
    return kSliceColumns * Block::kCodeBits;
  }
}

// Where the flag of a slice's weight i is. The last of eight even flags has no place.
template <class Block>
QUERN_PORTABLE constexpr int flag_place(int i) {
  return kIndexesBits<Block> + i / 8 * kRunFlags<Block> + i % 8 / Block::kFlagWeights;
}

// Where the scale field of the group with a slice's weight i is. Its offset field follows.
template <class Block>
QUERN_PORTABLE constexpr int group_place(int i) {
  return codes_bits<Block>() + i / Block::kGroupWeights * kGroupFields<Block> * Block::kGroupScaleBits;
}

template <class Block>
QUERN_PORTABLE constexpr int slice_bytes() {
  if constexpr (Block::kClass == CodeClass::kFloat) {
    return codes_bits<Block>() / 8;
  } else {
    return divide_up(group_place<Block>(kSliceColumns), 8);
  }
}

template <class Block>
QUERN_CONSTANT int kWords = slice_bytes<Block>() / 4;
template <class Block>
QUERN_CONSTANT int kBytes = slice_bytes<Block>() % 4;

// The rest are in bytes from the start of a tile.

template <class Block>
QUERN_PORTABLE int64_t scales_start(int64_t slices) {
  return slices * kWords<Block> * 4 * kTileRows;
}

// Of the float scale of a column.
template <class Block>
QUERN_PORTABLE int64_t scale_start(int64_t slices, uint32_t column) {
  constexpr int64_t kEach = kGroupFields<Block> * kTileRows * sizeof(ScaleOf<Block>);
  return scales_start<Block>(slices) + column / kScaleWeights<Block> * kEach;
}

template <class Block>
QUERN_PORTABLE int64_t bytes_start(int64_t slices) {
  if constexpr (Block::kClass == CodeClass::kFloat) {
    return scales_start<Block>(slices);
  } else {
    return scale_start<Block>(slices, static_cast<uint32_t>(slices * kSliceColumns));
  }
}

template <class Block>
QUERN_PORTABLE int64_t tile_bytes(int64_t slices) {
  return divide_up(bytes_start<Block>(slices) + slices * kBytes<Block> * kTileRows, 16) * 16;
}

}  // namespace msl
}  // namespace quern
