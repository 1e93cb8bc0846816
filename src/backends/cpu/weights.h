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
  int panel_rows;
  size_t panel_bytes;
  std::byte* data = nullptr;

  [[nodiscard]] int64_t panels() const { return divide_up(rows, panel_rows); }
  [[nodiscard]] std::byte* panel(int64_t index) const { return data + index * panel_bytes; }
  void read_row(int64_t row, float* weights) const {
    kernels.read_row(panel(row / panel_rows), static_cast<int>(row % panel_rows), std::span(weights, columns));
  }
};

// The one copy of a plan's matrices that the backend keeps. It doesn't need the plan's storage once it is made.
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
