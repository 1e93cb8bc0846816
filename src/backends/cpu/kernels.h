// The kernels of matrix products, as one table for each instruction set. They run on the calling thread and don't
// allocate.
#pragma once

#include <cstddef>
#include <span>

#include "backends/cpu/layout.h"
#include "backends/cpu/targets.h"
#include "quern/format.h"

namespace quern::cpu {

// Matrix products go through the columns in chunks of this many.
constexpr int kChunkColumns = 256;
// How far ahead of their reads the kernels prefetch weights.
constexpr size_t kPrefetchBytes = 1536;

// A matrix as a file stores it. Strides are in bytes.
struct SourceMatrix {
  Format format;
  const std::byte* data;
  int64_t rows, columns;
  ptrdiff_t row_stride, block_stride;
};

// Its rows are tiles.
using Panel = Strided<std::byte>;

// The form in which a format's products read their inputs: [chunk][token], each of chunk_bytes.
struct InputCoding {
  size_t chunk_bytes;
  // Writes one token's chunks, each at the start of a row.
  void (*encode)(std::span<const float> input, Strided<std::byte> chunks);

  bool operator==(const InputCoding&) const = default;
};

// sums[token][row] = bias[row] + the panel's row times the token's input
struct PanelProduct {
  Panel panel;
  int64_t columns;
  std::span<const float> bias;  // from the panel's first row on; zeros after its end
  Strided<std::byte> inputs;    // a row of tokens for each chunk
  int tokens;
  float* sums;
};

struct FormatKernels {
  InputCoding coding;
  size_t block_bytes;  // of one block of each row of a tile
  // Rows past the end of the matrix repeat its last row.
  void (*pack_tile)(const SourceMatrix& matrix, int64_t first_row, std::byte* tile);
  void (*read_row)(const std::byte* tile, int row, std::span<float> weights);
  void (*multiply)(const PanelProduct& product);
};

// A value's result from these never depends on which other tokens or rows share the call.
struct Kernels {
  int tile_rows, panel_rows;
  FormatKernels (*for_format)(Format format);
  // Copies or adds the first `count` of each token's sums to outputs[token] + first.
  void (*deliver)(const float* sums, std::span<float* const> outputs, int64_t first, int count, bool add);
};

const Kernels& kernels_for(Target target);

}  // namespace quern::cpu
