#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <list>
#include <map>
#include <numeric>

#include "backends/matrices.h"
#include "backends/metal/backend.h"
#include "backends/reference/reference_executor.h"
#include "quern/error.h"

namespace quern::metal {
namespace {

constexpr double kMostError = 0.01;
// A GPU takes subnormal terms for 0, so results that are this small say nothing.
constexpr double kLeastSize = 1e-25;
// Enough for the matrix form and a second page, and then one token alone.
constexpr int kTokens = kPageTokens + 3;
constexpr int kFormatTokens = 7, kFormatRows = 70;

// A small model with each kind of step.
class Sample {
 public:
  explicit Sample(int head_size) {
    plan.token_embedding = matrix(kTokens, kWidth);
    const int pairs = head_size / 2;
    AttentionStep attention{.norm = norm(),
                            .query = {matrix(2 * head_size, kWidth)},
                            .key = {matrix(head_size, kWidth)},
                            .value = {matrix(head_size, kWidth)},
                            .output = {matrix(kWidth, 2 * head_size)},
                            .heads = 2,
                            .kv_heads = 1,
                            .head_size = head_size,
                            .score_scale = 2 / std::sqrt(static_cast<float>(head_size))};
    for (int i = 0; i < pairs; ++i)
      attention.rope.frequencies.push_back(std::pow(1e4, -static_cast<double>(i) / pairs));
    // The bias picks the experts, so that no rounding can.
    plan.steps = {
        attention,
        FeedForwardStep{norm(), std::nullopt, {matrix(kWidth, kWidth)}, {matrix(kWidth, kWidth)}, Activation::kGelu},
        ExpertStep{norm(),
                   {matrix(3, kWidth), {0, -100, 0}},
                   matrix(3 * kWidth, kWidth),
                   matrix(3 * kWidth, kWidth),
                   matrix(3 * kWidth, kWidth),
                   2}};
    plan.output_norm = norm();
    plan.output = {plan.token_embedding};
  }

  Plan plan;

 private:
  static constexpr int kWidth = 96;

  static Norm norm() { return {NormKind::kRms, 1e-5F, std::vector<float>(kWidth, 1)}; }

  // It keeps its input's size.
  Matrix matrix(int rows, int columns) {
    std::vector<float>& weights = weights_.emplace_back(rows * columns);
    const float most = std::sqrt(3 / static_cast<float>(columns));
    for (float& weight : weights) weight = most * 0x1p-15F * static_cast<int16_t>(scramble(drawn_++));
    return {F32::kFormat, rows, columns, reinterpret_cast<const std::byte*>(weights.data())};
  }

  std::list<std::vector<float>> weights_;
  uint64_t drawn_ = 0;
};

// Dequantizes a matrix's first rows, and multiplies it with them.
Plan plan_of(Matrix matrix) {
  matrix.rows = std::min<int64_t>(matrix.rows, kFormatRows);
  return {.token_embedding = matrix,
          .output_norm = {NormKind::kRms, 1e-5F, std::vector<float>(matrix.columns, 1)},
          .output = {matrix}};
}

std::vector<float> logits_of(Executor& executor, int vocabulary, int count) {
  std::vector<Token> tokens(count);
  for (int i = 0; i < count; ++i) tokens[i] = i % vocabulary;
  std::vector<float> logits(static_cast<size_t>(count) * vocabulary);
  constexpr std::array kPages = {1, 0};
  const auto all = std::span(logits);
  std::array<SequenceStep, 2> steps = {
      {{std::span(tokens).first(count - 1), 0, kPages, all.first(all.size() - vocabulary)},
       {std::span(tokens).last(1), count - 1, kPages, all.last(vocabulary)}}};
  for (SequenceStep& step : steps) executor.step({&step, 1});
  return logits;
}

void check(Gpu& gpu, const Plan& plan, int tokens, std::string_view what) {
  const int vocabulary = plan.vocabulary();
  const ExecutorOptions options{.kv_pages = 2};
  const std::vector<float> expected = logits_of(*reference::compile(plan, options), vocabulary, tokens);
  const std::vector<float> actual = logits_of(*compile(plan, options, gpu), vocabulary, tokens);
  for (int token = 0; token < tokens; ++token) {
    double errors = 0, squares = 0;
    for (int i = token * vocabulary; i < (token + 1) * vocabulary; ++i) {
      if (!std::isfinite(expected[i])) continue;  // the model's own fault
      errors += std::pow(actual[i] - expected[i], 2);
      squares += std::pow(expected[i], 2);
    }
    if (errors <= kMostError * kMostError * (squares + kLeastSize * kLeastSize)) continue;
    throw Error(fmt::format("results for {} are off by {:.3g}%", what, 100 * std::sqrt(errors / squares)));
  }
}

}  // namespace

std::optional<std::string> self_check(Gpu& gpu, const Plan* plan) {
  int head_size = 64;
  std::map<Format, Matrix> formats;
  if (plan != nullptr) {
    for (const Matrix& matrix : matrices_of(*plan)) formats.emplace(matrix.format, matrix);
    for (const Step& step : plan->steps) {
      if (const auto* attention = std::get_if<AttentionStep>(&step)) head_size = attention->head_size;
    }
  }
  try {
    check(gpu, Sample(head_size).plan, kTokens, "a small model");
    for (const auto& [format, matrix] : formats) check(gpu, plan_of(matrix), kFormatTokens, format_info(format).name);
  } catch (const Error& error) {
    return fmt::format("it failed its self-check: {}", error.what());
  }
  return std::nullopt;
}

}  // namespace quern::metal
