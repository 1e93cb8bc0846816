#include "selftest/random_plan.h"

#include <cmath>

namespace quern::test {
namespace {

constexpr float kScoreDeviation = 2;
constexpr float kStepGain = 3;

class PlanMaker {
 public:
  PlanMaker(const PlanShape& shape, RandomWeights& random) : shape_(shape), random_(random) {}

  Plan make() {
    Plan plan;
    // A tied embedding needs the scale of an output matrix.
    const float embedding_rms = shape_.tied ? unit_gain(shape_.width) : 1;
    plan.token_embedding = matrix(shape_.vocabulary, shape_.width, embedding_rms);
    if (shape_.positions > 0) plan.position_embedding = matrix(shape_.positions, shape_.width, embedding_rms);
    for (int layer = 0; layer < shape_.layers; ++layer) {
      plan.steps.emplace_back(attention());
      plan.steps.push_back(shape_.experts > 0 ? Step(mixture()) : Step(feed_forward()));
    }
    plan.output_norm = norm(shape_.norm, shape_.width);
    plan.output = shape_.tied ? Projection{plan.token_embedding} : projection(shape_.vocabulary, shape_.width);
    plan.storage = random_.storage();
    return plan;
  }

 private:
  static float unit_gain(int columns) { return 1 / std::sqrt(static_cast<float>(columns)); }

  Matrix matrix(int rows, int columns, float rms) {
    return random_.matrix(shape_.formats[matrices_++ % shape_.formats.size()], rows, columns, rms);
  }

  std::vector<float> bias(int size) { return random_.vector(shape_.biases ? size : 0, 0, 0.3F); }

  Projection projection(int rows, int columns, float gain = 1) {
    return {matrix(rows, columns, gain * unit_gain(columns)), bias(rows)};
  }

  Norm norm(NormKind kind, int size) {
    return {kind, 1e-5F, random_.vector(size, 1, 0.2F), bias(kind == NormKind::kLayer ? size : 0)};
  }

  // Each group of a random K-quant block has a large mean of its own. Without these signs, an embedding's would meet
  // those of the weights, and queries, keys and hidden units would come out four times too large.
  Norm step_norm() {
    Norm made = norm(shape_.norm, shape_.width);
    for (int i = 0; i < shape_.width; i += 2) made.gain[i] *= -1;
    return made;
  }

  AttentionStep attention() {
    const int query_width = shape_.heads * shape_.head_size;
    const int kv_width = shape_.kv_heads * shape_.head_size;
    // Head norms must have something to undo.
    const float gain = shape_.head_norms ? 3 : 1;
    AttentionStep step{.norm = step_norm(),
                       .query = projection(query_width, shape_.width, gain),
                       .key = projection(kv_width, shape_.width, gain),
                       .value = projection(kv_width, shape_.width),
                       .output = projection(shape_.width, query_width, kStepGain),
                       .rope = {shape_.rope},
                       .heads = shape_.heads,
                       .kv_heads = shape_.kv_heads,
                       .head_size = shape_.head_size,
                       .score_scale = kScoreDeviation * unit_gain(shape_.head_size)};
    if (shape_.head_norms) {
      step.query_norm = norm(NormKind::kRms, shape_.head_size);
      step.key_norm = norm(NormKind::kRms, shape_.head_size);
    }
    const int pairs = static_cast<int>(shape_.rotated_share * shape_.head_size) / 2;
    for (int i = 0; i < pairs; ++i) step.rope.frequencies.push_back(std::pow(1e4, -static_cast<double>(i) / pairs));
    return step;
  }

  FeedForwardStep feed_forward() {
    return {.norm = step_norm(),
            .gate = shape_.gated ? std::optional(projection(shape_.hidden, shape_.width)) : std::nullopt,
            .up = projection(shape_.hidden, shape_.width),
            .down = projection(shape_.width, shape_.hidden, kStepGain),
            .activation = shape_.activation};
  }

  ExpertStep mixture() {
    const int experts = shape_.experts, width = shape_.width, hidden = shape_.hidden;
    // No score comes near this bias, so no rounding can change the picks.
    std::vector<float> bias(experts, -1000);
    for (int i = 0; i < shape_.used; ++i) bias[experts - 1 - i * experts / shape_.used] = 0;
    const float gain = kStepGain / unit_gain(shape_.used);  // makes up for taking a mean
    return {.norm = step_norm(),
            .router = {random_.matrix(shape_.router, experts, width, unit_gain(width)), bias},
            .gate = matrix(experts * hidden, width, unit_gain(width)),
            .up = matrix(experts * hidden, width, unit_gain(width)),
            .down = matrix(experts * width, hidden, gain * unit_gain(hidden)),
            .used = shape_.used,
            .activation = shape_.activation};
  }

  const PlanShape& shape_;
  RandomWeights& random_;
  size_t matrices_ = 0;
};

}  // namespace

Plan random_plan(const PlanShape& shape, RandomWeights& random) { return PlanMaker(shape, random).make(); }

}  // namespace quern::test
