#include "quern/session.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <utility>

#include "gguf/model_file.h"
#include "quern/error.h"
#include "selftest/random_weights.h"

namespace quern {
namespace {

constexpr int64_t kWidth = 256;
constexpr int kTrainedContext = 32;

Model random_llama() {
  ModelFile file;
  file.metadata.set("general.architecture", std::string("llama"));
  file.metadata.set("llama.attention.layer_norm_rms_epsilon", 1e-5);
  for (const auto& [key, value] : std::map<std::string, int64_t>{{"block_count", 1},
                                                                 {"context_length", kTrainedContext},
                                                                 {"embedding_length", kWidth},
                                                                 {"feed_forward_length", kWidth},
                                                                 {"attention.head_count", 4}}) {
    file.metadata.set("llama." + key, value);
  }
  test::RandomWeights random(3);
  const auto add = [&](const std::string& name, const Matrix& matrix, std::vector<int64_t> shape) {
    file.tensors[name + ".weight"] = {matrix.format, std::move(shape), {matrix.data, matrix.bytes()}};
  };
  for (const char* name : {"token_embd", "output", "blk.0.attn_q", "blk.0.attn_k", "blk.0.attn_v", "blk.0.attn_output",
                           "blk.0.ffn_gate", "blk.0.ffn_up", "blk.0.ffn_down"}) {
    add(name, random.matrix(Q8_0::kFormat, kWidth, kWidth, 0.1F), {kWidth, kWidth});
  }
  for (const char* name : {"output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"}) {
    add(name, random.constant_matrix(F32::kFormat, 1, kWidth, 1), {kWidth});
  }
  file.storage = random.storage();
  return Model(std::move(file));
}

class SessionTest : public testing::Test {
 protected:
  StopReason generate(const std::vector<Token>& prompt, const GenerationOptions& options) {
    return session_.generate(prompt, options, [&](Token token) {
      generated_.push_back(token);
      return generated_.size() != cancel_after_;
    });
  }

  std::vector<Token> afresh(const GenerationOptions& options) {
    session_.clear();
    generated_.clear();
    generate({1, 2, 3}, options);
    return generated_;
  }

  Session session_{random_llama()};
  std::vector<Token> generated_;
  size_t cancel_after_ = 0;
};

TEST_F(SessionTest, GreedyTakesTheHighestLogit) {
  const std::vector<Token> greedy = afresh({.sampling = {.temperature = 0}, .max_tokens = 1});
  session_.clear();
  std::vector<Token> highest;
  session_.logits(std::vector<Token>{1, 2, 3}, [&](std::span<const float> rows) {
    const std::span<const float> last = rows.last(kWidth);
    highest = {static_cast<Token>(std::ranges::max_element(last) - last.begin())};
  });
  EXPECT_EQ(greedy, highest);
}

TEST_F(SessionTest, TheSeedDecidesTheText) {
  EXPECT_EQ(afresh({.sampling = {.seed = 1}}), afresh({.sampling = {.seed = 1}}));
  EXPECT_NE(afresh({.sampling = {.seed = 1}}), afresh({.sampling = {.seed = 2}}));
}

TEST_F(SessionTest, GoesOnWhereItStopped) {
  cancel_after_ = 4;
  EXPECT_EQ(generate({1, 2, 3}, {}), StopReason::kCancelled);
  EXPECT_EQ(generate({}, {.max_tokens = 5}), StopReason::kMaxTokens);
  EXPECT_EQ(generated_.size(), 9);
  EXPECT_EQ(generate({}, {}), StopReason::kContextFull);
  EXPECT_EQ(generate({}, {}), StopReason::kContextFull);
  EXPECT_EQ(generated_.size(), kTrainedContext - 2);

  const std::vector<Token> in_parts = generated_;
  cancel_after_ = 0;
  EXPECT_EQ(afresh({}), in_parts);
}

TEST(Session, TakesUpALongPromptThatWasCancelled) {
  Session session(random_llama(), {.device = "cpu", .context = 3000});
  const std::vector<Token> prompt(2500, 1);
  std::vector<Token> generated;
  const auto keep = [&](Token token) {
    generated.push_back(token);
    return true;
  };
  EXPECT_EQ(session.generate(prompt, {.is_cancelled = [] { return true; }}, keep), StopReason::kCancelled);
  EXPECT_TRUE(generated.empty());
  session.generate({}, {.max_tokens = 4}, keep);

  const std::vector<Token> resumed = std::exchange(generated, {});
  session.clear();
  session.generate(prompt, {.max_tokens = 4}, keep);
  EXPECT_EQ(generated, resumed);
}

TEST_F(SessionTest, KeepsTheStopTokenToItself) {
  const std::vector<Token> whole = afresh({});
  const std::vector<Token> before(whole.begin(), std::ranges::find(whole, whole[5]));
  EXPECT_EQ(afresh({.stop_tokens = {whole[5]}}), before);
}

TEST_F(SessionTest, StaysUsableAfterBadInput) {
  EXPECT_THROW(generate({}, {}), Error);
  EXPECT_THROW(generate({1}, {.max_tokens = -1}), Error);
  EXPECT_THROW(generate({1}, {.sampling = {.top_p = 2}}), Error);
  EXPECT_THROW(generate(std::vector<Token>(kTrainedContext + 1), {}), Error);
  generate({1, 2, 3}, {});
  const std::vector<Token> after_errors = generated_;
  EXPECT_EQ(afresh({}), after_errors);
}

TEST_F(SessionTest, ReusesTheStartThatAPromptShares) {
  const GenerationOptions options{.max_tokens = 5};
  const std::vector<Token> expected = afresh(options), prompt = {1, 2, 3};
  for (const auto& [earlier, left] : std::map<std::vector<Token>, size_t>{{{1, 2, 3, 4}, 1}, {{1, 9}, 2}, {{9}, 3}}) {
    session_.clear();
    generate(earlier, options);
    generated_.clear();
    const std::span<const Token> rest = session_.reuse_prefix(prompt);
    EXPECT_EQ(rest.size(), left);
    generate({rest.begin(), rest.end()}, options);
    EXPECT_EQ(generated_, expected);
  }
}

}  // namespace
}  // namespace quern
