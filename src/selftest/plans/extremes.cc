// Values that overflow a careless kernel, or that an average over random weights would hide.
#include <cmath>
#include <numeric>

#include "selftest/plans/tolerance.h"
#include "selftest/plans/trial.h"
#include "selftest/random_plan.h"

namespace quern::test {
namespace {

class PlanExtremes : public DeviceTest {
 protected:
  // Checks a changed plan with float and with quantized weights, in prefill and in decode.
  template <class Change>
  void check(PlanShape shape, Change change) {
    for (const Format format : {F16::kFormat, Q4_K::kFormat}) {
      SCOPED_TRACE(format_info(format).name);
      shape.formats = {format};
      Plan plan = random_plan(shape, random_);
      change(plan);
      Trial(plan, device_).run({10, 1});
    }
  }

  // Every logit is `columns` x `input`.
  void check_sums_of_ones(int columns, float input) {
    for (const FormatInfo& info : all_formats()) {
      SCOPED_TRACE(info.name);
      Plan plan = random_plan({.width = columns, .vocabulary = 5, .layers = 0}, random_);
      plan.output_norm = {NormKind::kLayer, 1, std::vector<float>(columns), std::vector<float>(columns, input)};
      plan.output.weights = random_.constant_matrix(info.format, plan.vocabulary(), columns, 1);
      Trial(plan, device_).run({2, 1});
    }
  }

  RandomWeights random_{4};
};

FeedForwardStep& feed_forward(Plan& plan) { return std::get<FeedForwardStep>(plan.steps[1]); }

std::vector<float> alternating(int64_t size, float value) {
  std::vector<float> values(size, value);
  for (size_t i = 1; i < values.size(); i += 2) values[i] = -value;
  return values;
}

// With one input set, each logit is one weight, and rounding the inputs to 8 bits loses nothing.
TEST_F(PlanExtremes, EachWeightAlone) {
  constexpr int kWidth = 256;
  std::vector<float> identity(kWidth * kWidth);
  for (int i = 0; i < kWidth; ++i) identity[i * kWidth + i] = 1;
  std::vector<Token> tokens(kWidth);
  std::iota(tokens.begin(), tokens.end(), 0);

  for (const FormatInfo& info : all_formats()) {
    SCOPED_TRACE(info.name);
    Plan plan = random_plan({.formats = {info.format}, .width = kWidth, .vocabulary = kWidth, .layers = 0}, random_);
    plan.token_embedding = random_.float_matrix(identity, kWidth);
    Trial trial(plan, device_);
    trial.set_noise(3 * kHalfNoise);  // a weight's largest terms are 3 times the weights' root mean square
    Sequence sequence = trial.sequence(tokens);
    trial.feed(sequence, kWidth - 1);
    trial.feed(sequence, 1);
  }
}

TEST_F(PlanExtremes, SumsOf81920) { check_sums_of_ones(4096, 20); }
TEST_F(PlanExtremes, EqualInputsOf3000) { check_sums_of_ones(256, 3000); }
TEST_F(PlanExtremes, InputsOfZero) { check_sums_of_ones(256, 0); }

TEST_F(PlanExtremes, FeedForwardInputsOf3000) {
  check({.gated = false}, [](Plan& plan) {
    for (float& gain : feed_forward(plan).norm.gain) gain *= 3000;
  });
}

TEST_F(PlanExtremes, FeedForwardActivationsOf100000) {
  check({}, [](Plan& plan) {
    FeedForwardStep& step = feed_forward(plan);
    step.gate.value().bias.assign(step.up.weights.rows, 316);
    step.up.bias = alternating(step.up.weights.rows, 316);
  });
}

TEST_F(PlanExtremes, ActivationsAtPlusAndMinus100) {
  for (const Activation activation : {Activation::kGelu, Activation::kSilu}) {
    SCOPED_TRACE(activation == Activation::kGelu ? "GELU" : "SiLU");
    check({.gated = false, .activation = activation}, [](Plan& plan) {
      Projection& up = feed_forward(plan).up;
      up.bias = alternating(up.weights.rows, 100);
    });
  }
}

TEST_F(PlanExtremes, ScoresPastTheRangeOfExp) {
  Plan plan = random_plan({}, random_);
  std::get<AttentionStep>(plan.steps[0]).score_scale *= 30;
  Trial(plan, device_).run({70, 1});
}

// Trained models keep a few channels of the stream thousands of times larger than the rest.
constexpr int kOutlier = 77;
constexpr float kOutlierValue = 100000;

void add_outlier(Plan& plan) {
  std::vector<float>& bias = feed_forward(plan).down.bias;
  bias.assign(plan.width(), 0);
  bias[kOutlier] = kOutlierValue;
}

TEST_F(PlanExtremes, OutlierInTheStream) { check({.layers = 2}, add_outlier); }

TEST_F(PlanExtremes, OutlierThatTheNormsUndo) {
  check({.layers = 2}, [](Plan& plan) {
    add_outlier(plan);
    const float root_width = std::sqrt(static_cast<float>(plan.width()));
    for (Norm* norm : {&std::get<AttentionStep>(plan.steps[2]).norm, &std::get<FeedForwardStep>(plan.steps[3]).norm,
                       &plan.output_norm}) {
      for (float& gain : norm->gain) gain *= kOutlierValue / root_width / 4;  // the other channels are near 4
      norm->gain[kOutlier] = 1 / root_width;
    }
  });
}

TEST_F(PlanExtremes, StreamAsSmallAsEpsilon) {
  for (const NormKind norm : {NormKind::kLayer, NormKind::kRms}) {
    check({.norm = norm}, [&](Plan& plan) {
      plan.token_embedding = random_.matrix(F32::kFormat, plan.vocabulary(), plan.width(), 0.003F);
    });
  }
}

TEST_F(PlanExtremes, LayerNormOfAStreamFarFromZero) {
  check({.norm = NormKind::kLayer},
        [](Plan& plan) { std::get<AttentionStep>(plan.steps[0]).output.bias.assign(plan.width(), 50); });
}

}  // namespace
}  // namespace quern::test
