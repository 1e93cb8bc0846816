#include "backends/cpu/attention_kernels.h"

#include <cmath>

#include "backends/cpu/each_target.h"
#include "selftest/random_weights.h"

namespace quern::test {
namespace {

using Floats = std::vector<float>;
using CpuAttentionKernels = OnEachTarget;

TEST_P(CpuAttentionKernels, SteerKeysToScoreBetterAsHalves) {
  constexpr int kSize = 72;
  const auto squared_error = [&](const Floats& key, const Floats& stored, const Floats& query) {
    std::array<Half, cpu::round_up(kSize, cpu::kMaxLanes)> halves{};
    cpu::attention_kernels_for(target()).to_halves(stored, halves.data());
    double error = 0;
    for (int i = 0; i < kSize; ++i) error += query[i] * (halves[i].value() - key[i]);
    return error * error;
  };
  RandomWeights random(1);
  std::array<double, 2> own{}, unrelated{};  // without steering, and with it
  for (int trial = 0; trial < 500; ++trial) {
    Floats key = random.vector(kSize, 0, 1);
    for (const int outlier : {3, 40, 71}) key[outlier] *= 20;
    const Floats query = random.vector(kSize, 0, 1);
    const Floats other = random.vector(kSize, 0, 1);
    std::array stored{key, key};
    cpu::attention_kernels_for(target()).steer_key(stored[1], query);
    for (const int i : {0, 1}) {
      own[i] += squared_error(key, stored[i], query);
      unrelated[i] += squared_error(key, stored[i], other);
    }
  }
  EXPECT_LT(own[1], own[0] / 4);
  EXPECT_LT(unrelated[1], unrelated[0] * 1.25);
}

INSTANTIATE_TEST_SUITE_P(, CpuAttentionKernels, OnEachTarget::all(), OnEachTarget::label);

}  // namespace
}  // namespace quern::test
