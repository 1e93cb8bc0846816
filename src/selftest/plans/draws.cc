// Sampling, as each backend does it.
#include <gmock/gmock.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <numeric>
#include <set>

#include "backends/host_sampler.h"
#include "selftest/plans/trial.h"
#include "selftest/random_plan.h"

namespace quern::test {
namespace {

using testing::Each;
using testing::ElementsAre;

constexpr Sampling kUnfiltered{.top_k = 0, .top_p = 1, .min_p = 0, .temperature = 1};
constexpr Sampling kGreedy{.temperature = 0};
constexpr int kLargeVocabulary = 150'001;

// The same draw at `count` positions, which have independent noise.
std::vector<Draw> repeated(const Sampling& sampling, int count) {
  std::vector<Draw> draws(count, {sampling});
  for (int i = 0; i < count; ++i) draws[i].position = i;
  return draws;
}

std::vector<float> logits_of(std::vector<float> probabilities) {
  for (float& probability : probabilities) probability = std::log(probability);
  return probabilities;
}

class PlanDraws : public DeviceTest {
 protected:
  static constexpr int kBatch = 64;

  // A plan whose logits are always these.
  Plan fixed_plan(const std::vector<float>& logits) {
    const int vocabulary = static_cast<int>(logits.size());
    Plan plan = random_plan({.formats = {Q8_0::kFormat}, .width = 32, .vocabulary = vocabulary, .layers = 0}, random_);
    plan.output = {random_.constant_matrix(Q8_0::kFormat, vocabulary, plan.width(), 0), logits};
    return plan;
  }

  // Carries out each draw as a sequence of one token, and checks it against the host's. Where the settings ask for
  // fewer cases, the host alone does the rest.
  std::vector<Token> draw(const std::vector<float>& logits, const std::vector<Draw>& draws, size_t batch = kBatch) {
    const auto executor = compile(fixed_plan(logits), {.kv_pages = kBatch}, device_);
    const Token token = 0;
    std::vector<int32_t> pages(kBatch);
    std::iota(pages.begin(), pages.end(), 0);
    std::vector<SequenceStep> steps;
    for (size_t i = 0; i < std::min<size_t>(draws.size(), settings().cases.value_or(INT_MAX)); ++i) {
      steps.push_back({.tokens = {&token, 1}, .pages = {&pages[i % kBatch], 1}, .draw = draws[i], .drawn = -2});
    }
    for (size_t i = 0; i < steps.size(); i += batch) {
      executor->step(std::span(steps).subspan(i, std::min(batch, steps.size() - i)));
    }

    std::vector<Token> drawn;
    std::vector<Token> drawn_on_host;
    for (size_t i = 0; i < draws.size(); ++i) {
      std::vector<float> copy = logits;
      drawn_on_host.push_back(draw_on_host(copy, draws[i]));
      drawn.push_back(i < steps.size() ? steps[i].drawn : drawn_on_host.back());
    }
    EXPECT_EQ(drawn, drawn_on_host);
    return drawn;
  }

  std::set<Token> survivors(const std::vector<float>& logits, Sampling sampling) {
    sampling.temperature = 100;  // makes all survivors about equally likely
    const std::vector<Token> drawn = draw(logits, repeated(sampling, 40));
    return {drawn.begin(), drawn.end()};
  }

  RandomWeights random_{5};
};

TEST_F(PlanDraws, GreedyTakesTheLowestIdAmongEquals) {
  std::vector<float> logits = random_.vector(kLargeVocabulary, -20, 1);
  logits[140'000] = logits[70'001] = logits[99'999] = -3;
  EXPECT_THAT(draw(logits, {{kGreedy}}), ElementsAre(70'001));
  EXPECT_THAT(draw({-1, -0.F, 0.F}, {{kGreedy}}), ElementsAre(1));
}

TEST_F(PlanDraws, ReachTheLastToken) {
  std::vector<float> logits = random_.vector(kLargeVocabulary, 0, 1);
  logits.back() = 50;
  EXPECT_THAT(draw(logits, {{kGreedy}, {kUnfiltered}, {Sampling{}}}), Each(kLargeVocabulary - 1));
}

TEST_F(PlanDraws, TopKKeepsTies) {
  const std::vector<float> logits = {-1, 2, 0.5, -3, 0.5, 0.25};
  EXPECT_THAT(survivors(logits, {.top_k = 1, .top_p = 1, .min_p = 0}), ElementsAre(1));
  EXPECT_THAT(survivors(logits, {.top_k = 2, .top_p = 1, .min_p = 0}), ElementsAre(1, 2, 4));
  EXPECT_THAT(survivors({1, -1, 0}, {.top_k = 1000, .top_p = 1, .min_p = 0}), ElementsAre(0, 1, 2));
}

TEST_F(PlanDraws, TopPKeepsTies) {
  const std::vector<float> logits = logits_of({0.15, 0.4, 0.05, 0.25, 0.15});
  EXPECT_THAT(survivors(logits, {.top_k = 0, .top_p = 0, .min_p = 0}), ElementsAre(1));
  EXPECT_THAT(survivors(logits, {.top_k = 0, .top_p = 0.6, .min_p = 0}), ElementsAre(1, 3));
  EXPECT_THAT(survivors(logits, {.top_k = 0, .top_p = 0.7, .min_p = 0}), ElementsAre(0, 1, 3, 4));
}

TEST_F(PlanDraws, TopPComesAfterTopKAndBeforeMinP) {
  const std::vector<float> logits = logits_of({0.1, 0.4, 0.2, 0.3});
  EXPECT_THAT(survivors(logits, {.top_k = 3, .top_p = 0.75, .min_p = 0}), ElementsAre(1, 3));
  EXPECT_THAT(survivors(logits, {.top_k = 0, .top_p = 0.75, .min_p = 0.4}), ElementsAre(1, 2, 3));
}

TEST_F(PlanDraws, MinPIsRelativeToTheLikeliest) {
  const std::vector<float> logits = logits_of({0.1, 0.4, 0.2, 0.3});
  EXPECT_THAT(survivors(logits, {.top_k = 0, .top_p = 1, .min_p = 0.6}), ElementsAre(1, 3));
  EXPECT_THAT(survivors(logits, {.top_k = 0, .top_p = 1, .min_p = 1}), ElementsAre(1));
}

TEST_F(PlanDraws, PenaltiesApplyToTheirOwnSequence) {
  const std::vector<TokenCount> seen = {{0, 3}, {1, 1}};
  const Sampling repeat{.repeat_penalty = 2, .temperature = 0};
  const Sampling frequency{.frequency_penalty = 0.6, .temperature = 0};
  const Sampling presence{.presence_penalty = 0.9, .temperature = 0};
  const Sampling strong_presence{.presence_penalty = 2.1, .temperature = 0};
  EXPECT_THAT(
      draw({5, 4, 3},
           {{repeat, 0, seen}, {frequency, 0, seen}, {presence, 0, seen}, {strong_presence, 0, seen}, {repeat}}),
      ElementsAre(2, 1, 0, 2, 0));
  EXPECT_THAT(draw({-2, -2.5, -3}, {{repeat, 0, seen}}), ElementsAre(2));
}

TEST_F(PlanDraws, DependOnTheSeedAndThePositionAlone) {
  Sampling reseeded = kUnfiltered;
  reseeded.seed = uint64_t{1} << 40;
  const auto drawn =
      draw(std::vector<float>(5000), {{kUnfiltered, 7}, {reseeded, 7}, {kUnfiltered, 8}, {kUnfiltered, 7}});
  EXPECT_EQ(drawn[0], drawn[3]);
  EXPECT_NE(drawn[0], drawn[1]);
  EXPECT_NE(drawn[0], drawn[2]);
}

TEST_F(PlanDraws, FollowTheTemperedDistribution) {
  constexpr int kCount = 256;
  Sampling sampling = kUnfiltered;
  sampling.temperature = 0.5;  // squares the odds
  const auto drawn = draw(logits_of({1, 3, 0, 2}), repeated(sampling, kCount));
  const std::vector<double> shares = {1 / 14., 9 / 14., 0, 4 / 14.};
  for (Token token = 0; token < std::ssize(shares); ++token) {
    const double mean = kCount * shares[token];
    EXPECT_NEAR(std::count(drawn.begin(), drawn.end(), token), mean, 3 * std::sqrt(mean * (1 - shares[token])));
  }
}

TEST_F(PlanDraws, GiveNoTokenForBrokenLogits) {
  const std::vector<Draw> draws = {{kGreedy}, {kUnfiltered}, {Sampling{}}};
  for (const float broken : {NAN, -NAN, INFINITY}) {
    std::vector<float> logits = random_.vector(3001, 0, 1);
    logits[2345] = broken;
    EXPECT_THAT(draw(logits, draws), Each(kNoToken)) << broken;
  }
  EXPECT_THAT(draw(std::vector<float>(7, -INFINITY), draws), Each(kNoToken));
}

TEST_F(PlanDraws, AgreeWithTheHostOnALargeVocabulary) {
  std::vector<TokenCount> seen;
  for (Token token = 0; token < kLargeVocabulary; token += 97) seen.push_back({token, 1 + token % 3});
  std::vector<Draw> draws;
  for (const int top_k : {0, 40, 5000}) {
    for (const float top_p : {0.3F, 0.95F, 1.F}) {
      for (const float min_p : {0.F, 0.05F}) {
        const Sampling sampling{.repeat_penalty = 1.1,
                                .frequency_penalty = -0.5,
                                .top_k = top_k,
                                .top_p = top_p,
                                .min_p = min_p,
                                .temperature = 1.5,
                                .seed = draws.size()};
        draws.push_back({sampling, 0, seen});
      }
    }
  }
  const std::vector<float> logits = random_.vector(kLargeVocabulary, 0, 3);
  EXPECT_THAT(draw(logits, draws), Each(testing::Ge(0)));
  // A backend may share out a row differently when it has few.
  for (const int batch : {1, 3}) draw(logits, draws, batch);
}

// The hint turns out wrong at times: the caller feeds another token, draws differently, or leaves a sequence out.
TEST_F(PlanDraws, AreTheSameWhenStepsPromiseToContinue) {
  constexpr int kPrompt = kPageTokens - 4, kSteps = 14;
  const Plan plan = random_plan({.width = 64, .heads = 1, .kv_heads = 1, .hidden = 64}, random_);
  const auto generate = [&](int sequences, bool continues) {
    const auto executor = compile(plan, {.kv_pages = 2 * sequences}, device_);
    std::vector<int32_t> pages(2 * sequences);
    std::iota(pages.begin(), pages.end(), 0);
    std::vector<std::vector<Token>> texts(sequences, {1});
    texts.front().resize(kPrompt, 2);
    for (int turn = 0; turn < kSteps; ++turn) {
      std::vector<SequenceStep> steps;
      for (int i = 0; i < sequences - (turn == 11 && sequences > 1 ? 1 : 0); ++i) {
        const int size = static_cast<int>(texts[i].size()), position = turn == 0 ? 0 : size - 1;
        Draw draw{kUnfiltered, size};
        draw.sampling.seed = i + (turn == 9 ? sequences : 0);
        steps.push_back({.tokens = std::span(texts[i]).subspan(position),
                         .position = position,
                         .pages = std::span(pages).subspan(2 * i, size > kPageTokens ? 2 : 1),
                         .draw = draw,
                         .continues = continues});
      }
      executor->step(steps);
      for (size_t i = 0; i < steps.size(); ++i)
        texts[i].push_back((steps[i].drawn + (turn == 7 ? 1 : 0)) % plan.vocabulary());
    }
    return texts;
  };
  for (const int sequences : {1, 3, 9}) EXPECT_EQ(generate(sequences, true), generate(sequences, false)) << sequences;
}

TEST_F(PlanDraws, UseTheLastRowAndLeaveTheLogitsAlone) {
  const Plan plan = random_plan({}, random_);
  const auto executor = compile(plan, {.kv_pages = 1}, device_);
  const std::vector<Token> tokens = {5, 6, 7, 8};
  const int32_t page = 0;
  std::vector<TokenCount> seen;
  for (Token token = 0; token < plan.vocabulary(); token += 2) seen.push_back({token, 1});
  const Draw draw{{.presence_penalty = 5, .seed = 9}, 4, seen};

  for (const size_t count : {4, 1}) {
    SCOPED_TRACE(count);
    const auto run = [&](std::span<float> logits, std::optional<Draw> wanted) {
      SequenceStep step{std::span(tokens).first(count), 0, {&page, 1}, logits, wanted};
      executor->step({&step, 1});
      return step.drawn;
    };
    std::vector<float> without_draw(count * plan.vocabulary());
    std::vector<float> with_draw(without_draw.size());
    run(without_draw, std::nullopt);
    const Token drawn = run(with_draw, draw);
    EXPECT_TRUE(with_draw == without_draw);
    EXPECT_EQ(drawn, draw_on_host(std::span(without_draw).last(plan.vocabulary()), draw));
    EXPECT_EQ(drawn, run({}, draw));
  }
}

}  // namespace
}  // namespace quern::test
