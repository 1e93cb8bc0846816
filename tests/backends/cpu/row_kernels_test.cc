#include "backends/cpu/rows/row_kernels.h"

#include <cmath>

#include "backends/cpu/each_target.h"

namespace quern::test {
namespace {

using Floats = std::vector<float>;
using CpuRowKernels = OnEachTarget;

TEST_P(CpuRowKernels, ActivateToFloatPrecision) {
  Floats inputs{-3e38F, -1e20F, 1e20F, 3e38F};
  while (inputs.size() < 4096) inputs.push_back(static_cast<float>(inputs.size()) / 20 - 102);
  Floats silu = inputs;
  Floats gelu = inputs;
  cpu::row_kernels_for(target()).activate(Activation::kSilu, silu, nullptr);
  cpu::row_kernels_for(target()).activate(Activation::kGelu, gelu, nullptr);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const double x = inputs[i];
    const double bound = 5e-7 * std::abs(x);
    ASSERT_NEAR(silu[i], x / (1 + std::exp(-x)), bound) << x;
    ASSERT_NEAR(gelu[i], x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))), bound) << x;
  }
}

INSTANTIATE_TEST_SUITE_P(, CpuRowKernels, OnEachTarget::all(), OnEachTarget::label);

}  // namespace
}  // namespace quern::test
