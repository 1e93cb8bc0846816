// From tiles to numbers. Each vector has a component for each of a tile's rows. Callers unroll their loops over a
// slice's columns, so that every shift is a constant and every word is loaded once.
#pragma once

#include "backends/metal/kernels/tile_layout.h"
#include "backends/metal/kernels/views.metal"

#define QUERN_INLINE inline __attribute__((always_inline))

namespace quern {
namespace msl {

// Fills the first kLevelTableBytes of the group's memory, if the format needs that.
template <class Block>
void share_levels(Thread self) {
  if constexpr (kHasLevelTable<Block>) {
    if (self.index() < 16) self.memory[self.index()] = float(level_of<Block>(self.index()) - Block::kCodeBias);
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
}

// Of numbers below 2^23, less `bias`. This spares a conversion, which is slower than a sum.
inline float4 whole_numbers(uint4 numbers, int bias) {
  return as_type<float4>(numbers | 0x4b000000U) - float((1 << 23) + bias);
}

template <class Scale>
float4 load_scales(device uint8_t* from) {
  const vec<decltype(Scale::bits), 4> bits = *reinterpret_cast<device vec<decltype(Scale::bits), 4>*>(from);
  return float4(Scale{bits.x}.value(), Scale{bits.y}.value(), Scale{bits.z}.value(), Scale{bits.w}.value());
}

// A weight is scale * level + offset.
struct Scaling {
  float4 scale, offset;
};

template <class Block>
struct Slice {
  device uint8_t* tile;
  threadgroup float* level_table;
  uint slices, number;

  QUERN_INLINE uint4 word(int index) const {
    if (index < kWords<Block>) return reinterpret_cast<device uint4*>(tile)[index * slices + number];
    device uchar4* bytes = reinterpret_cast<device uchar4*>(tile + bytes_start<Block>(slices)) + number;
    uint4 rest = uint4(bytes[0]);
    if (kBytes < Block >> 1) rest |= uint4(bytes[slices]) << 8U;
    if (kBytes < Block >> 2) rest |= uint4(bytes[2 * slices]) << 16U;
    return rest;
  }

  QUERN_INLINE uint4 field(int place, int bits) const {
    uint4 value = word(place / 32) >> uint(place % 32);
    if (place % 32 + bits > 32) value |= word(place / 32 + 1) << uint(32 - place % 32);
    return bits < 32 ? value & ((1U << bits) - 1) : value;
  }

  QUERN_INLINE uint4 code(int i) const {
    if constexpr (Block::kClass == CodeClass::kCodebook) {
      using Codebook = typename Block::Codebook;
      const uint4 index = field(i / Codebook::kEntryWeights * Codebook::kIndexBits, Codebook::kIndexBits);
      const uint4 entry = uint4(uint(Codebook::entries()[index.x]), uint(Codebook::entries()[index.y]),
                                uint(Codebook::entries()[index.z]), uint(Codebook::entries()[index.w]));
      const uint4 flag = Block::kHasEvenFlags && i % 8 == 7 ? popcount(field(flag_place<Block>(i - 7), 7)) & 1U
                                                            : field(flag_place<Block>(i), 1);
      return (entry >> uint(i % Codebook::kEntryWeights * 4) & 15U) | flag << uint(Block::kCodeBits - 1);
    } else if constexpr (Block::kClass == CodeClass::kTernary) {
      const int digit = i % kByteTrits;
      const uint power = (digit & 1 ? 3 : 1) * (digit & 2 ? 9 : 1) * (digit & 4 ? 81 : 1);
      return (field(i / kByteTrits * 8, 8) * power & 255U) * 3U >> 8U;
    } else {
      return field(i * Block::kCodeBits, Block::kCodeBits);
    }
  }

  // Of column i, less kCodeBias. A float's level is its value.
  QUERN_INLINE float4 level(int i) const {
    if constexpr (Block::kClass == CodeClass::kFloat) {
      constexpr int kBits = 8 * sizeof(Block);
      return numbers_of(Block::kType, field(i * kBits, kBits));
    } else if constexpr (kHasLevelTable<Block>) {
      const uint4 at = code(i);
      return float4(level_table[at.x], level_table[at.y], level_table[at.z], level_table[at.w]);
    } else {
      return whole_numbers(code(i), Block::kCodeBias);
    }
  }

  // Of the group with column i.
  QUERN_INLINE Scaling scaling(int i) const {
    Scaling result = {float4(1.0F), float4(0.0F)};
    if constexpr (Block::kClass != CodeClass::kFloat) {
      using Scale = ScaleOf<Block>;
      device uint8_t* scales = tile + scale_start<Block>(slices, number * kSliceColumns + i);
      result.scale = load_scales<Scale>(scales) * Block::kUnit;
      if (Block::kHasOffset) result.offset = load_scales<Scale>(scales + kTileRows * sizeof(Scale));
      constexpr int kBits = Block::kGroupScaleBits;
      if (kBits > 0) {
        const int place = group_place<Block>(i);
        result.scale *= whole_numbers(field(place, kBits) * uint(Block::kGroupScaleStep), Block::kGroupScaleBias);
        if (Block::kHasOffset) result.offset *= whole_numbers(field(place + kBits, kBits), 0);
      }
    }
    return result;
  }

  static constexpr int group_weights() {
    if constexpr (Block::kClass == CodeClass::kFloat) {
      return kSliceColumns;
    } else {
      return Block::kGroupWeights;
    }
  }

  static constexpr bool has_offset() {
    if constexpr (Block::kClass == CodeClass::kFloat) {
      return false;
    } else {
      return Block::kHasOffset;
    }
  }
};

}  // namespace msl
}  // namespace quern
