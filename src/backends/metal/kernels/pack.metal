// From blocks to tiles.
#pragma once

#include "backends/metal/kernels/blocks.metal"
#include "backends/metal/kernels/tile_layout.h"

namespace quern {
namespace msl {

template <class Block>
struct SliceBits {
  uint words[kWords<Block> + 1];

  void put(int place, int bits, uint value) {
    words[place / 32] |= value << place % 32;
    if (place % 32 + bits > 32) words[place / 32 + 1] |= value >> (32 - place % 32);
  }
};

// Puts in weight `at` of the slice, which is weight i of the block.
template <class Block>
void put_code(thread SliceBits<Block>& string, int at, const thread Block& block, int i) {
  if constexpr (Block::kClass == CodeClass::kCodebook) {
    constexpr int kEntryWeights = Block::Codebook::kEntryWeights, kIndexBits = Block::Codebook::kIndexBits;
    if (at % kEntryWeights == 0)
      string.put(at / kEntryWeights * kIndexBits, kIndexBits, block.index(i / kEntryWeights));
    if (!Block::kHasEvenFlags || at % 8 != 7) string.put(flag_place<Block>(at), 1, block.flag(i));
  } else if constexpr (Block::kClass == CodeClass::kTernary) {
    if (at % kByteTrits != 0) return;
    uint digits = 0;
    for (int j = 0; j < kByteTrits; ++j) digits = 3 * digits + (at + j < kSliceColumns ? block.code(i + j) : 0);
    string.put(at / kByteTrits * 8, 8, (digits * 256 + 242) / 243);  // as in TritPlanes
  } else {
    string.put(at * Block::kCodeBits, Block::kCodeBits, block.code(i));
  }
}

// Puts in a group of the slice, and stores its float scale if it is the first to have that. Rows and columns past the
// matrix get scales of 0.
template <class Block>
void put_group(constant PackArguments& call, thread SliceBits<Block>& string, device uint8_t* tile, Place place,
               long column) {
  const bool exists = place.c < call.shape[2] && column < call.shape[3];
  const Block block = exists ? load_block<Block>(call.blocks, place, column) : Block{};
  const int at = int(column % kSliceColumns), first = int(column % Block::kBlockWeights);
  const int group = first / Block::kGroupWeights;
  for (int i = 0; i < Block::kGroupWeights; ++i) put_code(string, at + i, block, first + i);

  constexpr int kBits = Block::kGroupScaleBits;
  if (kBits > 0) string.put(group_place<Block>(at), kBits, group_scale_field(block, group));
  if (kBits > 0 && Block::kHasOffset) string.put(group_place<Block>(at) + kBits, kBits, block.group_offset(group));

  if (first % kScaleWeights<Block> != 0) return;
  using Bits = decltype(ScaleOf<Block>::bits);
  const long start = scale_start<Block>(divide_up(call.shape[3], kSliceColumns), uint(column));
  device Bits* scales = reinterpret_cast<device Bits*>(tile + start) + place.c % kTileRows;
  scales[0] = scale_of(block, group).bits;
  if (Block::kHasOffset) scales[kTileRows] = block.offset().bits;
}

// A thread takes one slice of a row.
template <class Block>
void pack(constant PackArguments& call, Thread self) {
  const long slices = divide_up(call.shape[3], kSliceColumns);
  long tile_number = self.item();
  const long component = take(tile_number, kTileRows);
  const long slice = take(tile_number, slices);
  long a = tile_number;
  const long row = take(a, divide_up(call.shape[2], kTileRows)) * kTileRows + component;
  const long b = take(a, call.shape[1]);
  if (a >= call.shape[0]) return;
  const Place place = {a, b, row};
  device uint8_t* tile = call.tiles + tile_number * tile_bytes<Block>(slices);

  SliceBits<Block> string = {};
  const long first = slice * kSliceColumns;
  if constexpr (Block::kClass == CodeClass::kFloat) {
    constexpr int kBits = 8 * sizeof(Block);
    const Row weights = {call.blocks.data + offset_of(call.blocks.strides, place),
                         call.blocks.strides[3] / long(sizeof(Block)), row < call.shape[2] ? call.shape[3] : 0,
                         Block::kType};
    for (int at = 0; at < kSliceColumns; at += 4) {
      const uint4 bits = load_bits(weights, first + at);
      for (int i = 0; i < 4; ++i) string.put((at + i) * kBits, kBits, bits[i]);
    }
  } else {
    for (int at = 0; at < kSliceColumns; at += Block::kGroupWeights) put_group(call, string, tile, place, first + at);
  }

  for (int i = 0; i < kWords<Block>; ++i) {
    reinterpret_cast<device uint*>(tile)[(i * slices + slice) * kTileRows + component] = string.words[i];
  }
  for (int i = 0; i < kBytes<Block>; ++i) {
    const long at = bytes_start<Block>(slices) + (i * slices + slice) * kTileRows + component;
    tile[at] = uint8_t(string.words[kWords<Block>] >> 8 * i);
  }
}

}  // namespace msl
}  // namespace quern

QUERN_FORMAT_KERNEL(pack, PackArguments)
