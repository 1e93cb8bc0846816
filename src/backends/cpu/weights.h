#pragma once

#include <map>
#include <span>
#include <tuple>
#include <vector>

#include "backends/cpu/kernels.h"
#include "backends/cpu/memory.h"
#include "backends/cpu/thread_pool.h"

namespace quern::cpu {

// A matrix as panels of rows, the last of them padded.
struct PackedMatrix {
  FormatKernels kernels;
  int64_t rows;
  int columns;
  int tile_rows;
  size_t tile_bytes;
  Panel first_panel{};
  ptrdiff_t panel_stride = 0;

  [[nodiscard]] int64_t panels() const { return divide_up(rows, tile_rows * kPanelTiles); }
  [[nodiscard]] Panel panel(int64_t index) const { return first_panel.from(0, index * panel_stride); }
  [[nodiscard]] std::byte* tile(int64_t index) const { return panel(index / kPanelTiles).row(index % kPanelTiles); }
  void read_row(int64_t row, float* weights) const {
    kernels.read_row(tile(row / tile_rows), static_cast<int>(row % tile_rows), std::span(weights, columns));
  }
};

// The one copy of a plan's matrices that the backend keeps. It doesn't need the plan's storage once it is made.
//
// One core reads several distant streams faster than a single one. So the memory is kPanelTiles strips, each with one
// tile of every panel in the order of use, and a step sweeps them side by side.
class Weights {
 public:
  Weights(const Plan& plan, const Kernels& kernels, ThreadPool& pool);

  [[nodiscard]] const PackedMatrix& operator[](const Matrix& matrix) const { return matrices_.at(key_of(matrix)); }

 private:
  // Tied matrices have one key.
  using Key = std::tuple<uintptr_t, Format, int64_t, int64_t>;
  static Key key_of(const Matrix& matrix) {
    return {reinterpret_cast<uintptr_t>(matrix.data), matrix.format, matrix.rows, matrix.columns};
  }

  std::map<Key, PackedMatrix> matrices_;
  Buffer memory_;
};

}  // namespace quern::cpu
