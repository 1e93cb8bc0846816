#include "engine/engine.h"

#include <gmock/gmock.h>

#include <cmath>
#include <map>
#include <numeric>
#include <random>

#include "engine/capacity.h"
#include "quern/error.h"
#include "selftest/random_plan.h"

namespace quern {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

std::vector<Token> counting(int count, Token first = 0) {
  std::vector<Token> tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

// Runs no model: each logit is its token's position, and every draw gives `answer`.
struct ScriptedExecutor : Executor {
  [[nodiscard]] int max_step_tokens() const override { return 100; }

  void step(std::span<SequenceStep> batch) override {
    std::vector<size_t>& sizes = steps.emplace_back();
    for (SequenceStep& step : batch) {
      sizes.push_back(step.tokens.size());
      const size_t end = step.position + step.tokens.size();
      EXPECT_EQ(step.pages.size(), pages_for(end));
      const size_t rows = step.logits.size() / vocabulary;
      for (size_t row = 0; row < rows; ++row) {
        std::ranges::fill(step.logits.subspan(row * vocabulary, vocabulary), end - rows + row + logit_offset);
      }
      if (!step.draw) continue;
      EXPECT_EQ(step.draw->position, end);
      step.drawn = answer;
      seen.clear();
      for (const TokenCount& entry : step.draw->seen) seen[entry.token] += entry.count;
    }
  }

  size_t vocabulary = 0;
  Token answer = 7;
  float logit_offset = 0;
  std::vector<std::vector<size_t>> steps;  // the tokens of each sequence in each
  std::map<Token, int> seen;               // by the latest draw
};

struct Scripted {
  explicit Scripted(int pages = 16, int vocabulary = 1000)
      : executor(new ScriptedExecutor),
        engine(std::unique_ptr<Executor>(executor), pages, {.vocabulary = vocabulary, .context = 256}) {
    executor->vocabulary = vocabulary;
  }

  void advance() { engine.advance(std::array{sequence.get()}); }

  ScriptedExecutor* executor;
  Engine engine;
  std::unique_ptr<Sequence> sequence = engine.new_sequence();
};

TEST(Engine, Refuses300TokensInAContextOf256) {
  Scripted run;
  EXPECT_THAT([&] { run.sequence->append(counting(300)); },
              ThrowsMessage<Error>(AllOf(HasSubstr("300"), HasSubstr("256"))));
  EXPECT_EQ(run.sequence->size(), 0);
}

TEST(Engine, RefusesTokensOutsideTheVocabulary) {
  Scripted run;
  EXPECT_THAT([&] { run.sequence->append(counting(2, 999)); }, ThrowsMessage<Error>(HasSubstr("token 1000")));
  EXPECT_THAT([&] { run.sequence->append(counting(2, -1)); }, ThrowsMessage<Error>(HasSubstr("token -1")));
  EXPECT_EQ(run.sequence->size(), 0);
}

TEST(Engine, RefusesSamplingOutOfRange) {
  for (const Sampling& sampling : std::vector<Sampling>{{.penalty_window = -1},
                                                        {.repeat_penalty = 0},
                                                        {.frequency_penalty = INFINITY},
                                                        {.presence_penalty = NAN},
                                                        {.top_k = -1},
                                                        {.top_p = 1.5},
                                                        {.min_p = -0.5},
                                                        {.temperature = NAN}}) {
    EXPECT_THROW(check_sampling(sampling), Error);
  }
}

TEST(Engine, CutsEachPromptAsIfItWereAlone) {
  Scripted run;
  std::vector<std::unique_ptr<Sequence>> owned;
  std::vector<Sequence*> batch;
  for (const int length : {30, 230, 40, 40}) {
    batch.push_back(owned.emplace_back(run.engine.new_sequence()).get());
    batch.back()->append(counting(length));
  }
  run.engine.advance(batch);
  run.engine.advance(batch);
  EXPECT_THAT(run.executor->steps, ElementsAre(ElementsAre(30), ElementsAre(100), ElementsAre(100), ElementsAre(30, 40),
                                               ElementsAre(40), ElementsAre(1, 1, 1, 1)));
  EXPECT_EQ(batch[1]->size(), 232);
}

TEST(Engine, TakesPagesAsNeededAndGetsThemBack) {
  Scripted run(2);
  run.sequence->append(counting(kPageTokens));
  run.advance();
  EXPECT_EQ(run.engine.free_pages(), 1);
  run.advance();
  EXPECT_EQ(run.engine.free_pages(), 0);

  const std::unique_ptr<Sequence> waiting = run.engine.new_sequence();
  waiting->append(counting(1));
  EXPECT_THAT([&] { run.engine.advance(std::array{waiting.get()}); }, ThrowsMessage<Error>(HasSubstr("cache is full")));
  run.sequence->truncate(10);
  run.engine.advance(std::array{waiting.get()});
  run.sequence.reset();
  EXPECT_EQ(run.engine.free_pages(), 1);
}

TEST(Engine, RefusesToFeedPastTheContextOrNothing) {
  Scripted run;
  EXPECT_THROW(run.advance(), Error);
  run.sequence->append(counting(256));
  run.advance();
  EXPECT_TRUE(run.sequence->past_context());
  EXPECT_THROW(run.advance(), Error);
}

TEST(Engine, CountsTheLatestTokensForPenalties) {
  Scripted run;
  run.sequence->append(counting(9));
  run.advance();
  EXPECT_TRUE(run.executor->seen.empty());

  run.sequence->set_sampling({.penalty_window = 6, .repeat_penalty = 1.1F});
  std::mt19937 random;
  for (int i = 0; i < 200; ++i) {
    std::map<Token, int> expected;
    for (const Token token : run.sequence->tokens().last(6)) ++expected[token];
    run.executor->answer = static_cast<Token>(random() % 8);
    run.advance();
    ASSERT_EQ(run.executor->seen, expected);
  }
}

TEST(Engine, TreatsNanLogitsAsAnError) {
  Scripted run;
  run.executor->answer = kNoToken;
  run.executor->logit_offset = NAN;
  EXPECT_THAT([&] { run.engine.logits(*run.sequence, counting(3), [](auto) { FAIL(); }); },
              ThrowsMessage<Error>(HasSubstr("NaN")));
  EXPECT_THAT([&] { run.advance(); }, ThrowsMessage<Error>(HasSubstr("NaN")));
}

TEST(Engine, HandsOverLogitsOfTheNewTokensInBoundedPieces) {
  constexpr size_t kVocabulary = 1 << 20;
  Scripted run(16, kVocabulary);
  run.sequence->append(counting(20));
  std::vector<Token> positions;
  run.engine.logits(*run.sequence, counting(30), [&](std::span<const float> rows) {
    EXPECT_LE(rows.size_bytes(), 64 << 20);
    for (size_t i = 0; i < rows.size(); i += kVocabulary) positions.push_back(static_cast<Token>(rows[i]));
  });
  EXPECT_EQ(positions, counting(30, 20));
}

// Runs a real backend in short steps, and keeps the logits behind each draw at a position from `first_watched` on.
struct WatchingExecutor : Executor {
  [[nodiscard]] int max_step_tokens() const override { return std::min(48, inner->max_step_tokens()); }

  void step(std::span<SequenceStep> batch) override {
    for (SequenceStep& step : batch) {
      if (step.draw && step.draw->position >= first_watched) step.logits = rows->emplace_back(vocabulary);
    }
    inner->step(batch);
  }

  std::unique_ptr<Executor> inner;
  int vocabulary = 0;
  int first_watched = 0;
  std::vector<std::vector<float>>* rows = nullptr;
};

TEST(Engine, OneGreedyPromptAloneAndAmongSevenOthersGivesTheSameLogits) {
  test::RandomWeights random(1);
  const Plan plan = test::random_plan({.formats = {Q4_K::kFormat, Q8_0::kFormat}, .layers = 2}, random);
  constexpr int kWatchedLength = 120;  // the others stay shorter
  constexpr int kPages = 24;
  const auto watched_logits = [&](Device device, const std::vector<int>& lengths) {
    std::vector<std::vector<float>> rows;
    auto executor = std::make_unique<WatchingExecutor>();
    executor->inner = compile(plan, {.kv_pages = kPages}, device);
    executor->vocabulary = plan.vocabulary();
    executor->first_watched = kWatchedLength;
    executor->rows = &rows;
    Engine engine(std::move(executor), kPages, {.vocabulary = plan.vocabulary(), .context = 192});
    std::vector<std::unique_ptr<Sequence>> owned;
    std::vector<Sequence*> batch;
    for (const int length : lengths) {
      batch.push_back(owned.emplace_back(engine.new_sequence()).get());
      batch.back()->set_sampling({.temperature = 0});
      batch.back()->append(counting(length, length));
    }
    for (int i = 0; i < 12; ++i) engine.advance(batch);
    return rows;
  };
  for (const Device device : {Device{DeviceKind::kCpu}, choose_device(std::nullopt, plan).device}) {
    const auto alone = watched_logits(device, {kWatchedLength});
    EXPECT_EQ(alone.size(), 12);
    EXPECT_TRUE(alone == watched_logits(device, {5, 70, 17, kWatchedLength, 1, 20, 64, 99})) << to_string(device);
  }
}

TEST(Capacity, IsCheckedAgainstPositionEmbeddingsAndMemory) {
  test::RandomWeights random(2);
  const Plan learned = test::random_plan({.positions = 128}, random);
  EXPECT_THAT([&] { start_engine(learned, {}, {.context = 129}, 1); },
              ThrowsMessage<Error>(AllOf(HasSubstr("129"), HasSubstr("128 positions"))));

  const PlannedModel deep{test::random_plan({.layers = 16, .kv_heads = 4}, random), 1 << 30};
  EXPECT_EQ(kv_bytes(deep.plan, {.sequences = 3, .context = 65}), 3 * 128 * 16 * 2 * 256 * 2);
  EXPECT_THAT([&] { start_engine(deep.plan, {}, {.context = 1 << 30}, 1); },
              ThrowsMessage<Error>(HasSubstr("MiB free")));
  EXPECT_THROW(start_engine(deep.plan, {}, {.sequences = 1 << 30, .context = 1 << 30}, 1), Error);
  EXPECT_LT(fitting_context(deep, {}, 1 << 30), 1 << 30);
  EXPECT_EQ(fitting_context(deep, {}, 100), 100);
}

}  // namespace
}  // namespace quern
