// The kernels on rows, as one table for each instruction set. They run on the calling thread and don't allocate.
#pragma once

#include <span>

#include "backends/cpu/targets.h"
#include "backends/plan.h"

namespace quern::cpu {

struct RowKernels {
  // `input` and `output` have the length of the norm's gain, and may be the same.
  void (*normalize)(const Norm& norm, const float* input, float* output);
  // values = activation(values) * factors, where `factors` may be null. The length is a multiple of panel_rows.
  void (*activate)(Activation activation, std::span<float> values, const float* factors);
};

const RowKernels& row_kernels_for(Target target);

}  // namespace quern::cpu
