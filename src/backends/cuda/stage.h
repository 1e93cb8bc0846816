// A plan as the kernels see it: a chain of stages, each of which reads what the one before it wrote.
#pragma once

#include <cuda_fp16.h>
#include <vector_types.h>

#include <algorithm>

#include "backends/cuda/attention/attention_stage.h"
#include "backends/executor.h"

namespace quern::cuda {

constexpr int kWarpSize = 32;
// Matrices are stored as tiles (tiles/layout.cuh). A tile's rows come in pairs, and its columns in two slabs.
constexpr int kTileRows = 16;
constexpr int kTilePairs = kTileRows / 2;
constexpr int kTileColumns = 256;
constexpr int kSlabColumns = 128;

template <class T>
QUERN_PORTABLE constexpr T divide_up(T value, int divisor) {
  return (value + divisor - 1) / divisor;
}
template <class T>
QUERN_PORTABLE constexpr T round_up(T value, int multiple) {
  return divide_up(value, multiple) * multiple;
}

// A run of row tiles in one format, each followed by the rest of its row of tiles.
struct MatrixPart {
  const std::byte* tiles;
  int format;  // its place in AllFormats
  int tile_bytes;
  int codebook_at;  // in the matrix's codebooks, if the format has one
  int first_row_tile, end_row_tile;
};

struct Codebooks {
  const std::byte* data;
  int bytes;  // a multiple of 128
};

// Matrices with the same input, as parts of one. Each starts on a tile boundary, and padding has zero weights.
// It may be the first of a stack.
struct PackedMatrix {
  static constexpr int kMaxParts = 3;

  MatrixPart parts[kMaxParts];
  const float4* pairs;  // for each pair of rows, the factors of their sums (x, y) and their biases (z, w)
  Codebooks codebooks;
  int row_tiles, column_tiles;

  [[nodiscard]] QUERN_PORTABLE const MatrixPart& part_of(int row_tile) const {
    return parts[row_tile < parts[0].end_row_tile ? 0 : row_tile < parts[1].end_row_tile ? 1 : 2];
  }
  [[nodiscard]] QUERN_PORTABLE const std::byte* tile(int row_tile, int column_tile, int matrix = 0) const {
    const MatrixPart& part = part_of(row_tile);
    const size_t row =
        static_cast<size_t>(matrix) * (part.end_row_tile - part.first_row_tile) + (row_tile - part.first_row_tile);
    return part.tiles + (row * column_tiles + column_tile) * part.tile_bytes;
  }
  [[nodiscard]] int largest_tile_bytes() const {
    return std::ranges::max(parts, {}, &MatrixPart::tile_bytes).tile_bytes;
  }
  [[nodiscard]] QUERN_PORTABLE const float4* pair(int index, int matrix = 0) const {
    return pairs + static_cast<size_t>(matrix) * row_tiles * kTilePairs + index;
  }
};

// Which matrix of a stack each block of tokens uses.
struct BlockMatrices {
  const int* table;  // with -1 for an unused block; or null
  int run;           // without a table, this many blocks use each

  QUERN_PORTABLE int operator[](int block) const { return table != nullptr ? table[block] : block / run; }
};

// What becomes of a pair of rows. It also decides which rows are paired.
enum class Epilogue {
  kStore,       // neighbours, written out
  kAccumulate,  // neighbours, added to the residual stream
  kActivate,    // two hidden units
  kGate,        // the gate and the up row of one hidden unit
  kGateLater,   // neighbours, written out. A tile has one format, so gate and up rows of two formats are two parts.
};

// Tensor cores take columns in runs of 8, and a tile deals them out so that a lane's columns share a scale.
// This is the column at a place in a run.
QUERN_PORTABLE int column_in_run(int run, int place) {
  return (run >> 4) * kSlabColumns + (place >> 1) * 32 + (run & 15) * 2 + (place & 1);
}

// The output that one row of a tile's pair feeds. Hidden units come out in the order that the next product reads.
QUERN_PORTABLE int output_of(Epilogue epilogue, int row_tile, int pair, int second) {
  if (epilogue == Epilogue::kGate) return column_in_run(row_tile, pair);
  if (epilogue == Epilogue::kActivate) return column_in_run(2 * row_tile + second, pair);
  return row_tile * kTileRows + 2 * pair + second;
}

struct DeviceNorm {
  const float* gain;  // null for no norm; padded with zeros to whole tiles, like the bias
  const float* bias;
  NormKind kind;
  float epsilon;
};

// The order of a decoded token's sums, whatever the kernel: column tile c adds to partial sum c % kPartialSums, partial
// sum p adds to split p % Product::splits, and the splits are added last.
constexpr int kPartialSums = 16;
constexpr int kMaxSplits = 8;

constexpr int kMaxRoutedExperts = 256;
constexpr int kMaxUsedExperts = kMaxSplits;

struct Routing {
  int experts, used;

  // The decode kernel has a power of two of places for a token's experts.
  [[nodiscard]] QUERN_PORTABLE int place_bits() const { return used > 4 ? 3 : used > 2 ? 2 : used > 1 ? 1 : 0; }
  [[nodiscard]] QUERN_PORTABLE int places() const { return 1 << place_bits(); }
};

struct Product {
  PackedMatrix matrix;
  DeviceNorm norm;  // of the input, which is then the residual stream
  int columns;
  float input_scale;  // the power of two that fits prefill's inputs into f16
  Epilogue epilogue;
  Activation activation;
  bool gates_input;  // which is then `columns` gates, followed by what they multiply
  int splits;
  Routing routing;

  // Then the matrix is a stack of experts. The router's product comes first, then gate and up, and then down.
  [[nodiscard]] QUERN_PORTABLE bool is_routed() const { return routing.used > 0; }
  [[nodiscard]] QUERN_PORTABLE bool has_norm(NormKind kind) const { return norm.gain != nullptr && norm.kind == kind; }
  // Whether a column tile of its input can be prepared without the rest.
  [[nodiscard]] QUERN_PORTABLE bool takes_tiles_alone() const { return !gates_input && !has_norm(NormKind::kLayer); }
  // Padding included.
  [[nodiscard]] QUERN_PORTABLE int outputs() const {
    return matrix.row_tiles * (epilogue == Epilogue::kGate ? kTilePairs : kTileRows);
  }
};

struct Stage {
  bool is_attention;
  union {
    Product product;
    Attention attention;
  };
};

// Room for what any stage hands to the next, padded to whole tiles.
inline int widest_results(std::span<const Stage> stages) {
  int width = 0;
  for (const Stage& stage : stages) {
    if (stage.is_attention) continue;
    width = std::max({width, stage.product.matrix.column_tiles * kTileColumns,
                      &stage == &stages.back() ? 0 : stage.product.outputs()});
  }
  return width;
}

// One token of a batch.
struct TokenSlot {
  static constexpr Token kJustDrawn = -2;  // stands for its entry in Batch::drawn

  Token token;
  int position;
  int first_page;  // where its sequence's pages start in Batch::pages
  bool is_last;    // of its sequence, in this batch

  bool operator==(const TokenSlot&) const = default;
};

// A batch, and the state of its tokens that is carried through all stages.
struct Batch {
  const TokenSlot* slots;
  const int32_t* pages;
  int tokens;
  const Token* drawn;  // by the previous step
  float* residual;
  int residual_stride;
  float2* rotations;  // cosine and sine
  int rotation_stride;
};

}  // namespace quern::cuda
