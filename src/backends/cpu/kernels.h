// The vector kernels, as one table for each instruction set. They run on the calling thread and don't allocate.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

#include "backends/executor.h"

namespace quern::cpu {

// Matrix products go through the columns in chunks of this many.
constexpr int kChunkColumns = 256;
// The floats in the widest vector of any instruction set.
constexpr int kMaxLanes = 16;
// A tile has a row of a matrix in each lane of a vector, and a panel has this many tiles.
constexpr ptrdiff_t kPanelTiles = 4;
// How far ahead of their reads the kernels prefetch weights.
constexpr size_t kPrefetchBytes = 1536;

template <class Integer>
constexpr Integer divide_up(Integer value, std::type_identity_t<Integer> divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Integer>
constexpr Integer round_up(Integer value, std::type_identity_t<Integer> multiple) {
  return divide_up(value, multiple) * multiple;
}

// Rows that lie `stride` elements apart.
template <class Element>
struct Strided {
  Element* data;
  ptrdiff_t stride;

  [[nodiscard]] Element* row(ptrdiff_t index) const { return data + index * stride; }
  [[nodiscard]] Strided from(ptrdiff_t index, ptrdiff_t column) const { return {row(index) + column, stride}; }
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
  int columns;
  std::span<const float> bias;  // from the panel's first row on; zeros after its end
  Strided<std::byte> inputs;    // a row of tokens for each chunk
  int tokens;
  float* sums;
};

struct FormatKernels {
  InputCoding coding;
  size_t block_bytes;  // of one block of each row of a tile
  // Rows past the end of the matrix repeat its last row.
  void (*pack_tile)(const Matrix& matrix, int64_t first_row, std::byte* tile);
  void (*read_row)(const std::byte* tile, int row, std::span<float> weights);
  void (*multiply)(const PanelProduct& product);
};

// One head's part of a page of the KV cache: keys as [element][position], then values as [position][element].
struct HeadPage {
  int head_size;

  [[nodiscard]] int value_stride() const { return round_up(head_size, kMaxLanes); }
  [[nodiscard]] size_t values_start() const { return static_cast<size_t>(head_size) * kPageTokens; }
  [[nodiscard]] size_t size() const { return values_start() + static_cast<size_t>(value_stride()) * kPageTokens; }
};

// Attention takes the context in segments that start at multiples of this, and merges their results in order.
constexpr int kSegmentTokens = 4 * kPageTokens;

// What turns a weighted sum of values into a softmax average: the highest score, and the weights' total.
struct SoftmaxState {
  float highest;
  float total;
};

// The attention of some queries to one segment of one head's cache.
struct SegmentAttention {
  HeadPage layout;
  std::span<const Half* const> pages;
  std::span<const Half* const> next_pages;  // at least one, likely to be attended to next
  const float* queries;                     // [query][element], already scaled
  std::span<const int> visible;  // how many of the segment's positions each query sees: at least 1, never falling
  float* scores;                 // scratch, [query][kSegmentTokens]
  float* sums;                   // [query][value_stride]
  SoftmaxState* states;
};

// A value's result from these never depends on which other tokens, rows or queries share the call.
struct Kernels {
  std::string_view name;
  int tile_rows, panel_rows;
  FormatKernels (*for_format)(Format format);
  // `input` and `output` have the length of the norm's gain, and may be the same.
  void (*normalize)(const Norm& norm, const float* input, float* output);
  // values = activation(values) * factors, where `factors` may be null. The length is a multiple of panel_rows.
  void (*activate)(Activation activation, std::span<float> values, const float* factors);
  // Copies or adds the first `count` of each token's sums to outputs[token] + first.
  void (*deliver)(const float* sums, std::span<float* const> outputs, int64_t first, int count, bool add);
  // Moves a key by about its rounding error, so that as halves it scores better with its token's `queries`.
  void (*steer_key)(std::span<float> key, std::span<const float> queries);
  void (*to_halves)(std::span<const float> values, Half* halves);
  void (*attend)(const SegmentAttention& attention);
  // Merges a later segment's result into an earlier one's. The length is a multiple of kMaxLanes.
  void (*merge)(std::span<float> sums, SoftmaxState& state, const float* later_sums, SoftmaxState later);
};

// The tables that this processor can run, fastest first.
std::vector<const Kernels*> supported_kernels();

}  // namespace quern::cpu
