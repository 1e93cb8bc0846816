// A matrix in the form that products read, and the units of work on it.
#pragma once

#include <span>

#include "backends/cpu/kernels.h"
#include "backends/cpu/memory.h"
#include "backends/cpu/thread_pool.h"

namespace quern::cpu {

// A matrix as panels of rows, the last of them padded. Until it has a place, each use of a panel packs it anew.
struct PackedMatrix {
  PackedMatrix(const SourceMatrix& matrix, const Kernels& target_kernels);

  [[nodiscard]] int panel_rows() const { return static_cast<int>(tile_rows * kPanelTiles); }
  [[nodiscard]] int64_t panels() const { return divide_up(source.rows, panel_rows()); }
  [[nodiscard]] bool has_place() const { return first_panel.data != nullptr; }
  // Without a place, this holds until the thread's next call.
  [[nodiscard]] Panel panel(int64_t index) const;
  // Needs a place.
  void pack_tile(int64_t index) const;
  void read_row(int64_t row, float* weights) const;

  // The room that a token's input takes in this format's coding.
  [[nodiscard]] size_t input_bytes() const {
    return divide_up(source.columns, kChunkColumns) * kernels.coding.chunk_bytes;
  }
  // A row of tokens for each chunk, in memory of input_bytes() for each token.
  [[nodiscard]] Strided<std::byte> inputs_at(std::byte* memory, size_t tokens) const {
    return {memory, static_cast<ptrdiff_t>(tokens * kernels.coding.chunk_bytes)};
  }
  [[nodiscard]] Strided<std::byte> from_token(Strided<std::byte> inputs, size_t token) const {
    return inputs.from(0, token * kernels.coding.chunk_bytes);
  }
  // Returns [token][row of the panel], in `sums`.
  std::span<float> multiply(int64_t index, std::span<const float> bias, Strided<std::byte> inputs, size_t tokens,
                            Buffer& sums) const;

  SourceMatrix source;  // whose data isn't read once the tiles are packed
  FormatKernels kernels;
  int tile_rows;
  size_t tile_bytes;  // in whole cache lines
  Panel first_panel{};
  ptrdiff_t panel_stride = 0;
};

// One core reads several distant streams faster than a single one. So weights lie in kPanelTiles strips, each with one
// tile of every panel in the order of use, and products sweep them side by side.
Panel reserve_strips(Buffer& memory, size_t strip_bytes);

// Enough to make unpacking the weights a small cost, and few enough that the inputs stay in the cache.
constexpr int kMaxProductTokens = 256;

// How many tokens a task takes. Where the panels are too few to keep all threads busy to the end, that isn't all.
size_t tokens_for_each_task(size_t tokens, int64_t panels, const ThreadPool& pool);

}  // namespace quern::cpu
