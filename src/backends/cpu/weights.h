#pragma once

#include <map>
#include <tuple>

#include "backends/cpu/packed_matrix.h"
#include "backends/plan.h"

namespace quern::cpu {

SourceMatrix source_of(const Matrix& matrix);

// The one copy of a plan's matrices that the backend keeps. Those that would take it past `room` bytes get no place.
class Weights {
 public:
  Weights(const Plan& plan, const Kernels& kernels, size_t room, ThreadPool& pool);

  // If so, the plan's storage is no longer needed.
  [[nodiscard]] bool all_have_places() const;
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
