// What the CPU promises beyond the conformance suite's tolerances.
#include <gmock/gmock.h>

#include <cmath>
#include <thread>

#include "backends/cpu/each_target.h"
#include "backends/cpu/product_operations.h"
#include "quern/error.h"
#include "selftest/random_weights.h"

namespace quern::test {
namespace {

using Floats = std::vector<float>;

constexpr int64_t kExperts = 5;
constexpr int64_t kRows = 77;
constexpr int64_t kColumns = 2080;
// Enough that the inputs fill the queue more than once.
constexpr int64_t kTokens = 2000;

class CpuProducts : public OnEachTarget {
 protected:
  static std::shared_ptr<const PackedWeights> pack(const Matrix& matrix, int64_t count) {
    return cpu::pack_weights({matrix.data, matrix.format, {1, count, matrix.rows / count, matrix.columns}}, {},
                             target());
  }

  static Floats times(const PackedWeights& weights, std::span<const float> inputs, int threads) {
    const int64_t tokens = std::ssize(inputs) / kColumns;
    Floats sums(tokens * kRows, NAN);
    weights.matmul({.x = {inputs.data(), DataType::kF32, {1, 1, tokens, kColumns}},
                    .out = {sums.data(), DataType::kF32, {1, 1, tokens, kRows}}},
                   {.threads = threads});
    return sums;
  }

  RandomWeights random_{1};
  const Matrix stack_ = random_.matrix(Q4_0::kFormat, kExperts* kRows, kColumns, 1);
  const Floats inputs_ = random_.vector(kTokens * kColumns, 0, 1);

  [[nodiscard]] Matrix expert(int64_t index) const {
    return {stack_.format, kRows, kColumns, stack_.row(index * kRows)};
  }
  [[nodiscard]] std::span<const float> input(int64_t token) const {
    return std::span(inputs_).subspan(token * kColumns, kColumns);
  }
};

TEST_P(CpuProducts, GiveTheSameBitsForAnyThreadsAndCallers) {
  const auto weights = pack(expert(0), 1);
  Floats expected;
  for (int64_t token = 0; token < kTokens; ++token) {
    std::ranges::copy(times(*weights, input(token), 1), std::back_inserter(expected));
  }
  std::vector<std::jthread> callers;
  for (const int threads : {0, 1, 2, 3}) {
    callers.emplace_back([&, threads] { EXPECT_TRUE(times(*weights, inputs_, threads) == expected) << threads; });
  }
}

TEST_P(CpuProducts, GiveAnExpertTheBitsOfItsOwnMatrix) {
  constexpr int64_t kSlots = 2;
  std::vector<int64_t> ids(kTokens * kSlots);
  for (size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<int64_t>(i * i / 3 % kExperts);
  Floats sums(ids.size() * kRows, NAN);
  pack(stack_, kExperts)
      ->expert_matmul({.x = {inputs_.data(), DataType::kF32, {1, kTokens, kSlots, kColumns}, {}, {0, kColumns, 0, 1}},
                       .ids = {ids.data(), DataType::kI64, {1, 1, kTokens, kSlots}},
                       .out = {sums.data(), DataType::kF32, {1, kTokens, kSlots, kRows}}},
                      {.threads = 2});
  std::vector<Floats> expected(kExperts);
  for (int64_t index = 0; index < kExperts; ++index) expected[index] = times(*pack(expert(index), 1), inputs_, 1);
  for (size_t i = 0; i < ids.size(); ++i) {
    ASSERT_TRUE(std::equal(&sums[i * kRows], &sums[i * kRows] + kRows, &expected[ids[i]][i / kSlots * kRows])) << i;
  }
}

TEST_P(CpuProducts, KeepEvenASmallMatrixNearItsSizeInTheFile) {
  for (const FormatInfo& format : all_formats()) {
    const Matrix matrix = random_.matrix(format.format, 64, 2048, 1);
    EXPECT_LE(pack(matrix, 1)->bytes(), 1.05 * matrix.bytes()) << format.name;
  }
}

TEST_P(CpuProducts, RefuseAViewLargerThanAnyMemory) {
  const Blocks repeated{inputs_.data(), F32::kFormat, {1, int64_t{1} << 56, 1, 1}, {}, {}};
  EXPECT_THAT([&] { cpu::pack_weights(repeated, {}, target()); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("out of memory")));
}

INSTANTIATE_TEST_SUITE_P(, CpuProducts, OnEachTarget::all(), OnEachTarget::label);

}  // namespace
}  // namespace quern::test
