#include <gmock/gmock.h>

#include <numeric>

#include "backends/cpu/cpu_executor.h"
#include "backends/cpu/each_target.h"
#include "backends/cpu/layout.h"
#include "quern/error.h"
#include "selftest/random_plan.h"

namespace quern::test {
namespace {

// Past two segments of attention.
constexpr int kTokens = 530;
constexpr int kPages = cpu::divide_up(kTokens, kPageTokens);

Plan small_plan(int experts = 0) {
  RandomWeights random(1);
  return random_plan({.formats = {Q8_0::kFormat, Q5_0::kFormat, F16::kFormat, Q4_1::kFormat},
                      .width = 96,
                      .vocabulary = 77,
                      .layers = 2,
                      .heads = 6,
                      .head_size = 16,
                      .hidden = 160,
                      .experts = experts,
                      .used = 3},
                     random);
}

// The logits of one sequence, fed `piece` tokens at a time.
std::vector<float> logits_of(Executor& executor, int piece) {
  constexpr size_t kVocabulary = 77;
  std::vector<Token> tokens(kTokens);
  for (size_t i = 0; i < tokens.size(); ++i) tokens[i] = static_cast<Token>(i * i % kVocabulary);
  std::vector<int32_t> pages(kPages);
  std::iota(pages.rbegin(), pages.rend(), 0);
  std::vector<float> logits(kTokens * kVocabulary);
  for (int position = 0; position < kTokens; position += piece) {
    const int count = std::min(piece, kTokens - position);
    SequenceStep step{.tokens = std::span(tokens).subspan(position, count),
                      .position = position,
                      .pages = pages,
                      .logits = std::span(logits).subspan(position * kVocabulary, count * kVocabulary)};
    executor.step({&step, 1});
  }
  return logits;
}

class CpuExecutor : public OnEachTarget {
 protected:
  static std::unique_ptr<Executor> compile(const Plan& plan, int threads) {
    return cpu::compile(plan, {.kv_pages = kPages, .threads = threads}, target());
  }
};

TEST_P(CpuExecutor, GivesTheSameBitsForAnyThreadsAndAnyCutOfThePrompt) {
  Plan mixture = small_plan(7);
  for (const int step : {1, 3}) std::get<ExpertStep>(mixture.steps[step]).router.bias.clear();  // so that picks vary
  for (const Plan& plan : {small_plan(), mixture}) {
    const std::vector<float> expected = logits_of(*compile(plan, 1), 256);
    for (const auto& [threads, piece] : {std::pair{1, 1}, {2, 1}, {2, 256}, {3, 7}, {7, 100}}) {
      EXPECT_TRUE(logits_of(*compile(plan, threads), piece) == expected) << threads << " threads, pieces of " << piece;
    }
  }
}

TEST_P(CpuExecutor, KeepsNoHoldOnThePlansStorageAndLeavesItIntact) {
  Plan plan = small_plan();
  const auto first = compile(plan, 2);
  const auto second = compile(plan, 2);
  const std::weak_ptr storage = plan.storage;
  plan = {};
  EXPECT_TRUE(storage.expired());
  EXPECT_TRUE(logits_of(*first, 256) == logits_of(*second, 256));
}

TEST_P(CpuExecutor, ReadsWhatDoesNotFitInMemoryFromThePlansStorage) {
  const std::vector<float> expected = logits_of(*compile(small_plan(), 1), 256);
  // From none of the matrices having a place, through some, to all.
  for (size_t memory = 0;; memory += 60'000) {
    Plan plan = small_plan();
    const auto executor = cpu::compile(plan, {.kv_pages = kPages, .threads = 2}, target(), memory);
    const std::weak_ptr storage = plan.storage;
    plan = {};
    ASSERT_TRUE(logits_of(*executor, 100) == expected) << memory << " bytes";
    if (!storage.expired()) continue;
    EXPECT_GT(memory, 120'000) << "less than the matrices take";
    return;
  }
}

INSTANTIATE_TEST_SUITE_P(, CpuExecutor, OnEachTarget::all(), OnEachTarget::label);

TEST(CpuTargets, EndWithThePortableOne) { EXPECT_EQ(cpu::supported_targets().back(), cpu::Target::kPortable); }

TEST(CpuTargets, AnUnknownOneIsRefusedWithTheChoices) {
  EXPECT_THAT([] { cpu::target_named("mmx"); },
              testing::ThrowsMessage<Error>(testing::ContainsRegex("'mmx'.*portable")));
}

}  // namespace
}  // namespace quern::test
