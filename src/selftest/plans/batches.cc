// Sequences that share steps and a cache.
#include <cmath>
#include <cstring>
#include <numeric>

#include "selftest/plans/trial.h"
#include "selftest/random_plan.h"

namespace quern::test {
namespace {

using PlanBatches = DeviceTest;

Plan plan_of(const PlanShape& shape) {
  RandomWeights random(2);
  return random_plan(shape, random);
}

Plan float_plan() { return plan_of({.width = 128, .layers = 2, .hidden = 192}); }

Plan quantized_plan() {
  return plan_of({.formats = {Q4_K::kFormat, Q8_0::kFormat, Q6_K::kFormat, or_q4_0(Q5_0::kFormat)}, .hidden = 256});
}

// Token 0 turns all that it touches into NaN.
Plan plan_with_a_nan_token() {
  RandomWeights random(3);
  Plan plan = random_plan({.width = 64, .layers = 2, .hidden = 64}, random);
  std::vector<float> embedding = random.vector(plan.vocabulary() * plan.width(), 0, 1);
  std::fill_n(embedding.begin(), plan.width(), NAN);
  plan.token_embedding = random.float_matrix(embedding, plan.width());
  return plan;
}

Sequence nan_sequence(Trial& trial, int length) {
  Sequence sequence = trial.sequence(std::vector<Token>(length, 0));
  sequence.expected.clear();
  return sequence;
}

Sequence clean_sequence(Trial& trial, int length) {
  std::vector<Token> tokens(length);
  std::iota(tokens.begin(), tokens.end(), 1);
  return trial.sequence(tokens);
}

bool same_bits(const Trial::Logits& a, const Trial::Logits& b) {
  return a.size() == b.size() && std::memcmp(a.data(), b.data(), a.size() * sizeof(float)) == 0;
}

// Three steps of `count` sequences: all start, half of them prefill while the others decode, and all decode.
std::vector<std::vector<int>> schedule(int count) {
  std::vector<std::vector<int>> pieces;
  pieces.reserve(count);
  for (int i = 0; i < count; ++i) pieces.push_back({i == 2 ? 70 : 1 + i * 5 % 13, i % 2 == 0 ? 1 : 2 + i % 9, 1});
  return pieces;
}

// Gives the logits of each step and sequence.
std::vector<std::vector<Trial::Logits>> run_together(Trial& trial, std::vector<Sequence>& sequences) {
  const auto pieces = schedule(static_cast<int>(sequences.size()));
  std::vector<std::vector<Trial::Logits>> logits;
  for (size_t step = 0; step < pieces.front().size(); ++step) {
    std::vector<Feed> feeds;
    for (size_t i = 0; i < sequences.size(); ++i) feeds.push_back({&sequences[i], pieces[i][step]});
    logits.push_back(trial.step(feeds));
  }
  return logits;
}

std::vector<Sequence> scheduled_sequences(Trial& trial, int count) {
  std::vector<Sequence> sequences;
  for (const auto& pieces : schedule(count)) {
    sequences.push_back(trial.random_sequence(std::reduce(pieces.begin(), pieces.end())));
  }
  return sequences;
}

void expect_same_alone_and_together(Trial trial, int count) {
  std::vector<Sequence> sequences = scheduled_sequences(trial, count);
  const auto together = run_together(trial, sequences);
  for (const int i : {0, 2, count - 1}) {
    Sequence alone = trial.sequence(sequences[i].tokens);
    for (size_t step = 0; step < together.size(); ++step) {
      const int tokens = schedule(count)[i][step];
      EXPECT_TRUE(same_bits(trial.step({{&alone, tokens}})[0], together[step][i]))
          << "sequence " << i << ", step " << step << " of " << tokens << " tokens";
    }
  }
}

TEST_F(PlanBatches, Of8GiveTheSameBitsAsAlone) { expect_same_alone_and_together({quantized_plan(), device_}, 8); }
TEST_F(PlanBatches, Of9GiveTheSameBitsAsAlone) { expect_same_alone_and_together({float_plan(), device_}, 9); }
TEST_F(PlanBatches, WithAQ8CacheGiveTheSameBitsAsAlone) {
  expect_same_alone_and_together({float_plan(), device_, {.kv_pages = 64, .cache_type = CacheType::kQ8_0}}, 9);
}
// The number of sequences decides how much of a long row a kernel holds at once.
TEST_F(PlanBatches, OfLongRowsGiveTheSameBitsAsAlone) {
  const std::vector<Format> formats = {Q4_K::kFormat, Q6_K::kFormat};
  for (const PlanShape& shape : {PlanShape{.formats = formats, .width = 5376, .vocabulary = 101, .hidden = 256},
                                 PlanShape{.formats = formats, .vocabulary = 101, .hidden = 10496}}) {
    Trial trial(plan_of(shape), device_);
    std::vector<Sequence> sequences(8);
    std::vector<Trial::Logits> alone;
    for (size_t i = 0; i < sequences.size(); ++i) {
      sequences[i] = trial.sequence({static_cast<Token>(i)});
      alone.push_back(trial.step({{&sequences[i], 1}})[0]);
    }
    for (const int count : {2, 3, 5, 8}) {
      std::vector<Feed> feeds;
      for (Sequence& sequence : std::span(sequences).first(count)) {
        sequence.position = 0;
        feeds.push_back({&sequence, 1});
      }
      const auto together = trial.step(feeds);
      for (int i = 0; i < count; ++i)
        EXPECT_TRUE(same_bits(together[i], alone[i])) << "sequence " << i << " of " << count;
    }
  }
}

TEST_F(PlanBatches, Of20GiveTheSameBitsAsAlone) { expect_same_alone_and_together({quantized_plan(), device_}, 20); }

// Kernels for many sequences come in several widths.
TEST_F(PlanBatches, OfAnySizeGiveTheSameBitsAsAlone) {
  constexpr int kMost = 131;
  Trial trial(plan_of({.formats = {Q4_K::kFormat}, .vocabulary = 101, .kv_heads = 1, .hidden = 256}), device_,
              {.kv_pages = kMost});
  std::vector<Sequence> sequences(kMost);
  for (int i = 0; i < kMost; ++i) sequences[i] = trial.sequence({i % 101});
  const Trial::Logits alone = trial.step({{&sequences.back(), 1}})[0];
  for (const int count : {4, 7, 16, 41, 57, 65, 90, 113, kMost}) {
    std::vector<Feed> feeds;
    for (Sequence& sequence : std::span(sequences).last(count)) {
      sequence.position = 0;
      feeds.push_back({&sequence, 1});
    }
    EXPECT_TRUE(same_bits(trial.step(feeds).back(), alone)) << count << " sequences";
  }
}

TEST_F(PlanBatches, LongAndShortContextsGiveTheSameBitsAsAlone) {
  Trial trial(plan_of({.width = 64, .heads = 2, .kv_heads = 1, .hidden = 64}), device_);
  Sequence long_one = trial.random_sequence(901);
  Sequence short_one = trial.random_sequence(151);
  trial.feed(long_one, 900);
  trial.feed(short_one, 150);
  const auto together = trial.step({{&short_one, 1}, {&long_one, 1}});
  --long_one.position;
  --short_one.position;
  EXPECT_TRUE(same_bits(trial.step({{&short_one, 1}})[0], together[0]));
  EXPECT_TRUE(same_bits(trial.step({{&long_one, 1}})[0], together[1]));
}

TEST_F(PlanBatches, GiveTheSameBitsFromRunToRun) {
  const auto run = [&](int threads) {
    Trial trial(quantized_plan(), device_, {.kv_pages = 16, .threads = threads});
    std::vector<Sequence> sequences = scheduled_sequences(trial, 4);
    return run_together(trial, sequences);
  };
  EXPECT_TRUE(run(1) == run(3));
}

TEST_F(PlanBatches, GiveEachSequenceTheRowsThatItAsksFor) {
  Trial trial(float_plan(), device_);
  Sequence a = trial.random_sequence(22);
  Sequence b = trial.random_sequence(22);
  Sequence c = trial.random_sequence(22);
  trial.step({{&a, 10, 0}, {&b, 10, 0}, {&c, 10, 0}});
  trial.step({{&a, 10, 1}, {&b, 10, 0}, {&c, 10, 3}});
  trial.step({{&a, 1, 0}, {&b, 1, 1}, {&c, 1, 0}});
  trial.step({{&c, 1}, {&a, 1}, {&b, 1}});
}

TEST_F(PlanBatches, CanFillAStep) {
  constexpr int kLength = 100;
  Trial trial(plan_of({.width = 64, .vocabulary = 101, .heads = 1, .kv_heads = 1, .hidden = 64}), device_,
              {.kv_pages = 512});
  std::vector<Sequence> sequences;
  for (int left = trial.max_step_tokens(); left > 0; left -= kLength) {
    sequences.push_back(trial.random_sequence(std::min(left, kLength)));
  }
  std::vector<Feed> feeds;
  feeds.reserve(sequences.size());
  for (Sequence& sequence : sequences) feeds.push_back({&sequence, static_cast<int>(sequence.tokens.size())});
  trial.step(feeds);
}

TEST_F(PlanBatches, ReusePages) {
  Trial trial(float_plan(), device_, {.kv_pages = 3});
  trial.run({3 * kPageTokens - 1, 1});
  trial.run({1, 1, 70, 1});
}

TEST_F(PlanBatches, IgnoreNanLeftInAReusedPage) {
  Trial trial(plan_with_a_nan_token(), device_, {.kv_pages = 2});
  Sequence earlier = nan_sequence(trial, 2 * kPageTokens);
  trial.feed(earlier, 2 * kPageTokens);
  trial.release(earlier);
  Sequence later = clean_sequence(trial, 72);
  for (const int tokens : {1, 5, 1, 64, 1}) trial.feed(later, tokens);
}

TEST_F(PlanBatches, IgnoreNanInANeighbour) {
  Trial trial(plan_with_a_nan_token(), device_);
  Sequence before = nan_sequence(trial, 6);
  Sequence clean = clean_sequence(trial, 6);
  Sequence after = nan_sequence(trial, 6);
  for (const int tokens : {5, 1}) trial.step({{&before, tokens}, {&clean, tokens}, {&after, tokens}});
}

}  // namespace
}  // namespace quern::test
