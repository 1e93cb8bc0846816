// Blocks as a file has them, and dequantization.
#pragma once

#include "backends/metal/kernels/views.metal"
#include "formats/block.h"

namespace quern {
namespace msl {

// A format's methods work on a thread's own copy of a block.
template <class Block>
Block load_block(constant BlockView& blocks, Place place, long column) {
  device uint8_t* from =
      blocks.data + offset_of(blocks.strides, place) + long(ulong(column) / Block::kBlockWeights) * blocks.strides[3];
  Block block;
  for (uint i = 0; i < sizeof(Block); ++i) reinterpret_cast<thread uint8_t*>(&block)[i] = from[i];
  return block;
}

// The GPU's arithmetic takes subnormal floats for 0, so tiny numbers are scaled by 2^64 through their bits.
struct Tiny {
  static bool is_one(float number) { return (as_type<uint>(number) << 1) < (64U << 24); }

  static float raised(float number) {
    const uint bits = as_type<uint>(number), sign = bits & 0x80000000U, magnitude = bits ^ sign;
    if (magnitude >= 1U << 23) return as_type<float>(bits + (64U << 23));
    return as_type<float>(sign | as_type<uint>(float(magnitude) * float_from_bits((127U - 85) << 23)));
  }

  // Of a sum of whole multiples of raised numbers, which needs no rounding.
  static float lowered(float number) {
    const uint bits = as_type<uint>(number), sign = bits & 0x80000000U, magnitude = bits ^ sign;
    if (magnitude >= 65U << 23) return as_type<float>(bits - (64U << 23));
    return as_type<float>(sign | uint(fabs(number) * float_from_bits((127U + 85) << 23)));
  }
};

// Weights i to i + 3, each equal to weight_of().
template <class Block>
float4 four_weights(const thread Block& block, int i) {
  const int group = i / Block::kGroupWeights;
  GroupScaling<Block> scaling(block, group);
  float4 levels, weights;
  QUERN_UNROLL
  for (int j = 0; j < 4; ++j) {
    levels[j] = float(level_of<Block>(code_of(block, i + j)) - Block::kCodeBias);
    weights[j] = scaling.weight(levels[j]);
  }
  // No F16 is subnormal as a float.
  if constexpr (sizeof(ScaleOf<Block>) != sizeof(Half)) {
    static_assert(Block::kGroupScaleBits == 0 && Block::kUnit == 1, "the block's scale must be the group's");
    const float scale = scale_of(block, group).value(), offset = block.offset().value();
    if (!Tiny::is_one(offset)) return weights;
    scaling.scale = Tiny::raised(scale);
    scaling.offset = Tiny::raised(offset);
    for (int j = 0; j < 4; ++j) {
      if (Tiny::is_one(scale)) {
        weights[j] = Tiny::lowered(scaling.weight(levels[j]));
      } else if (weights[j] == 0 && levels[j] == 0) {
        weights[j] = offset;
      }
    }
  }
  return weights;
}

// A thread takes one slice of a row.
template <class Block>
void dequantize(constant DequantizeArguments& call, Thread self) {
  long row = self.item();
  const long first = take(row, divide_up(call.shape[3], kSliceColumns)) * kSliceColumns;
  if (row >= call.shape[0] * call.shape[1] * call.shape[2]) return;
  const long end = min(first + kSliceColumns, call.shape[3]);
  const Place place = place_of(row, call.shape);
  const Row out = row_at(call.out, place, call.shape[3]);

  Place source = place;
  if (call.ids.data != nullptr) {
    source = {0, 0, load_index(call.ids, {0, place.a, place.b}, place.c)};
    if (source.c < 0 || source.c >= call.table_rows) {
      for (long column = first; column < end; column += 4) store(out, column, float4(NAN));
      return;
    }
  }

  if constexpr (Block::kClass == CodeClass::kFloat) {
    const Row weights = {call.blocks.data + offset_of(call.blocks.strides, source),
                         call.blocks.strides[3] / long(sizeof(Block)), out.size, Block::kType};
    for (long column = first; column < end; column += 4) store(out, column, load(weights, column));
  } else {
    constexpr int kRun = Block::kBlockWeights < kSliceColumns ? Block::kBlockWeights : kSliceColumns;
    for (long column = first; column < end; column += kRun) {
      const Block block = load_block<Block>(call.blocks, source, column);
      const int start = int(ulong(column) % Block::kBlockWeights);
      for (int i = 0; i < kRun; i += 4) store(out, column + i, four_weights(block, start + i));
    }
  }
}

}  // namespace msl
}  // namespace quern

QUERN_FORMAT_KERNEL(dequantize, DequantizeArguments)
