// The one place where the backend calls a format's accessors. It is compiled for the baseline instruction set only,
// for which the compiler vectorizes them best.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/kernels.h"

namespace quern::cpu {

// What the blocks of one row hold for a chunk of columns, block after block.
struct RowChunk {
  static constexpr int kMaxGroups = kChunkColumns / 16;

  uint8_t codes[kChunkColumns];         // or the flags of a codebook format
  uint16_t indexes[kChunkColumns / 4];  // into the codebook
  uint32_t fields[2 * kMaxGroups];      // each group's scale, and then its offset if it has one
  uint32_t numbers[2 * kMaxGroups];     // the bits of a block's float scales, and then of its offset if it has one
};

// Reads `count` blocks that lie `stride` bytes apart.
using BlockReader = void (*)(const std::byte* blocks, ptrdiff_t stride, int count, RowChunk& chunk);

// For any format but the floats.
BlockReader reader_of(Format format);

}  // namespace quern::cpu
