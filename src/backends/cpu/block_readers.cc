#include "backends/cpu/block_readers.h"

#include "formats/formats.h"

namespace quern::cpu {
namespace {

// Unrolled in full, the accessors have constant indexes.
template <class Block>
[[gnu::noinline, gnu::flatten]] void read_codes(const Block* __restrict block, uint8_t* __restrict codes) {
#pragma GCC unroll 256
  for (int i = 0; i < Block::kBlockWeights; ++i) {
    if constexpr (Block::kClass == CodeClass::kCodebook) {
      codes[i] = block->flag(i);
    } else {
      codes[i] = block->code(i);
    }
  }
}

template <class Block>
[[gnu::flatten]] void read_blocks(const std::byte* blocks, ptrdiff_t stride, int count, RowChunk& __restrict chunk) {
  uint16_t* index = chunk.indexes;
  uint32_t* field = chunk.fields;
  uint32_t* number = chunk.numbers;
  for (ptrdiff_t i = 0; i < count; ++i) {
    const Block& block = *reinterpret_cast<const Block*>(blocks + i * stride);
    read_codes(&block, chunk.codes + i * Block::kBlockWeights);
    if constexpr (Block::kClass == CodeClass::kCodebook) {
#pragma GCC unroll 64
      for (int run = 0; run < Block::kBlockWeights / Block::Codebook::kEntryWeights; ++run) *index++ = block.index(run);
    }
    if constexpr (Block::kGroupScaleBits > 0) {
#pragma GCC unroll 16
      for (int group = 0; group < Block::kBlockWeights / Block::kGroupWeights; ++group) {
        *field++ = group_scale_field(block, group);
        if constexpr (Block::kHasOffset) *field++ = block.group_offset(group);
      }
    }
    for (int group = 0; group < Block::kBlockWeights / kScaleWeights<Block>; ++group) {
      *number++ = scale_of(block, group).bits;
    }
    if constexpr (Block::kHasOffset) *number++ = block.offset().bits;
  }
}

}  // namespace

BlockReader reader_of(Format format) {
  BlockReader reader = nullptr;
  visit_format(format, [&]<class Block>(std::type_identity<Block>) {
    if constexpr (Block::kClass != CodeClass::kFloat) reader = read_blocks<Block>;
  });
  return reader;
}

}  // namespace quern::cpu
