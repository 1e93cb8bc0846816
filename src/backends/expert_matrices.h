#pragma once

#include "backends/plan.h"

namespace quern {

struct ExpertMatrices {
  Matrix gate, up, down;
};

// One expert's rows of a step's matrices.
inline ExpertMatrices expert_matrices(const ExpertStep& step, int expert) {
  const auto part = [&](const Matrix& all) {
    const int64_t rows = all.rows / step.experts();
    return Matrix{all.format, rows, all.columns, all.row(expert * rows)};
  };
  return {part(step.gate), part(step.up), part(step.down)};
}

}  // namespace quern
