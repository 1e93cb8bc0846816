// Mixtures of experts. Rounding may flip a near tie between two experts, which is no fault, so no plan here has one.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <utility>

#include "selftest/plans/trial.h"
#include "selftest/random_plan.h"

namespace quern::test {
namespace {

constexpr int kRoutingChannels = 32;
// More than the relative error of a term of a score, whose embedding, input and weight may each be rounded to F16.
constexpr double kTermError = 8 * 0x1p-11;

// The matrices here are all in RandomWeights' own memory.
void fill_row(const Matrix& matrix, int64_t row, int byte) {
  std::memset(const_cast<std::byte*>(matrix.row(row)), byte, matrix.row_bytes());
}

// Whether the experts that this row of the stream picks stay ahead of all others under the worst rounding. The norm
// multiplies all scores by one positive factor.
bool has_margin(const ExpertStep& step, std::span<const float> stream) {
  std::vector<std::pair<double, double>> scores(step.experts());  // with their errors
  std::vector<float> weights(stream.size());
  for (int expert = 0; expert < step.experts(); ++expert) {
    dequantize(step.router.weights.format, step.router.weights.row(expert), weights);
    for (size_t i = 0; i < stream.size(); ++i) {
      const double term = double{weights[i]} * step.norm.gain[i] * stream[i];
      scores[expert].first += term;
      scores[expert].second += kTermError * std::abs(term);
    }
  }
  std::sort(scores.begin(), scores.end(), std::greater());
  double floor = INFINITY;
  for (const auto& [score, error] : std::span(scores).first(step.used)) floor = std::min(floor, score - error);
  return std::all_of(scores.begin() + step.used, scores.end(),
                     [&](const auto& other) { return other.first + other.second < floor; });
}

class PlanExperts : public DeviceTest {
 protected:
  // In a random plan all tokens pick the same experts. In this one the routers read only a few channels, which no step
  // writes. So a token's picks follow from its embedding, which is drawn again until they have a margin.
  Plan routed_by_token(Plan plan) {
    const int stripe = plan.width() / kRoutingChannels;
    channels_.clear();
    for (int i = 0; i < kRoutingChannels; ++i) channels_.push_back(i * stripe + i * 5 % stripe);
    for (Step& step : plan.steps) {
      auto* mixture = std::get_if<ExpertStep>(&step);
      const Matrix& writer = mixture != nullptr ? mixture->down : std::get<AttentionStep>(step).output.weights;
      for (int64_t first = 0; first < writer.rows; first += plan.width()) {
        for (const int channel : channels_) fill_row(writer, first + channel, 0);
      }
      // The other channels grow to about 3, so these weights give scores near 1.
      if (mixture != nullptr) set_router(*mixture, [&](int, int) { return random_.vector(1, 0, 0.5F)[0]; });
    }

    std::vector<float> embedding;
    while (std::ssize(embedding) < plan.vocabulary() * plan.width()) {
      const std::vector<float> row = random_.vector(plan.width(), 0, 1);
      const auto is_clear = [&](const Step& step) {
        return !std::holds_alternative<ExpertStep>(step) || has_margin(std::get<ExpertStep>(step), row);
      };
      if (std::ranges::all_of(plan.steps, is_clear)) embedding.insert(embedding.end(), row.begin(), row.end());
    }
    plan.token_embedding = random_.float_matrix(embedding, plan.width());
    return plan;
  }

  Plan routed_plan(const PlanShape& shape) { return routed_by_token(random_plan(shape, random_)); }

  // `weight` takes an expert and the number of a routing channel.
  void set_router(ExpertStep& step, const std::function<float(int, int)>& weight) {
    const int64_t width = step.router.weights.columns;
    std::vector<float> weights(step.experts() * width);
    for (int expert = 0; expert < step.experts(); ++expert) {
      for (int i = 0; i < kRoutingChannels; ++i) weights[expert * width + channels_[i]] = weight(expert, i);
    }
    step.router = {random_.float_matrix(weights, width)};
  }

  // With a router that reads the whole stream, and then with picks that differ from token to token.
  void check(const PlanShape& shape, const std::vector<int>& pieces = {19, 1, 1}) {
    std::vector<std::string_view> formats;
    formats.reserve(shape.formats.size());
    for (const Format format : shape.formats) formats.push_back(format_info(format).name);
    SCOPED_TRACE(fmt::format("{} of {} experts of {} by {} in {}", shape.used, shape.experts, shape.hidden, shape.width,
                             fmt::join(formats, ", ")));
    const Plan plan = random_plan(shape, random_);
    Trial(plan, device_).run(pieces);
    SCOPED_TRACE("routed by token");
    Trial(routed_by_token(plan), device_).run(pieces);
  }

  RandomWeights random_{5};

 private:
  std::vector<int> channels_;
};

ExpertStep& mixture(Plan& plan) { return std::get<ExpertStep>(plan.steps[1]); }

// All else is F16, so that the tolerance is the experts' own.
PlanShape shape_of(Format gate, Format up, Format down, int hidden, int used, int experts) {
  PlanShape shape{.formats = std::vector(9, F16::kFormat), .vocabulary = 101, .heads = 1, .kv_heads = 1};
  shape.formats[5] = gate, shape.formats[6] = up, shape.formats[7] = down;
  shape.hidden = hidden, shape.used = used, shape.experts = experts;
  return shape;
}

PlanShape shape_of(Format format, int hidden, int used, int experts) {
  return shape_of(format, format, format, hidden, used, experts);
}

// As in a Q4_K_M file.
PlanShape two_layers() {
  PlanShape shape = shape_of(Q4_K::kFormat, Q4_K::kFormat, Q6_K::kFormat, 256, 3, 12);
  shape.formats.pop_back();  // so that the second layer has the same
  shape.layers = 2;
  return shape;
}

bool is_nan(const Trial::Logits& logits) {
  return !logits.empty() && std::ranges::all_of(logits, [](float logit) { return std::isnan(logit); });
}

TEST_F(PlanExperts, InEachFormat) {
  for (const FormatInfo& info : all_formats()) check(shape_of(info.format, 256, 2, 4));
}

TEST_F(PlanExperts, WithGateAndUpInDifferentFormats) {
  const std::span<const FormatInfo> all = all_formats();
  for (size_t i = 0; i < all.size(); i += 3) {
    check(shape_of(all[i].format, all[(i + all.size() / 2) % all.size()].format, Q8_0::kFormat, 96, 2, 5), {140, 5, 1});
  }
}

TEST_F(PlanExperts, WithRoutersInOtherFormats) {
  for (const Format format : {F16::kFormat, BF16::kFormat, Q8_0::kFormat, Q4_K::kFormat}) {
    SCOPED_TRACE(format_info(format).name);
    PlanShape shape = shape_of(F16::kFormat, 96, 3, 7);
    shape.router = format;
    Trial(random_plan(shape, random_), device_).run({19, 1});
  }
}

TEST_F(PlanExperts, OfAnyNumber) {
  for (const auto& [used, experts] : {std::pair{1, 4}, {2, 8}, {3, 33}, {6, 64}, {8, 8}, {8, 128}, {8, 130}}) {
    check(shape_of(Q8_0::kFormat, 96, used, experts));
  }
}

TEST_F(PlanExperts, OfAnySize) {
  for (const int hidden : {96, 256, 768, 1280}) {
    for (const Format format : {F16::kFormat, Q4_0::kFormat, Q6_K::kFormat}) {
      if (hidden % format_info(format).block_weights == 0) check(shape_of(format, hidden, 3, 4));
    }
  }
  for (const int width : {96, 576, 2048}) {
    PlanShape shape = shape_of(Q4_0::kFormat, 96, 2, 6);
    shape.width = width;
    check(shape);
  }
}

TEST_F(PlanExperts, InSeveralLayers) { check(two_layers(), {70, 1, 9, 1}); }

TEST_F(PlanExperts, WithGelu) {
  PlanShape shape = shape_of(F16::kFormat, 96, 2, 4);
  shape.activation = Activation::kGelu;
  check(shape);
}

// Two experts get over 150 tokens, at most 60 others get a few, and the rest get none.
TEST_F(PlanExperts, WithUnevenLoads) {
  Trial trial(routed_plan(shape_of(Q4_0::kFormat, 96, 2, 130)), device_);
  std::vector<Token> tokens(180, 100);
  for (size_t i = 0; i < tokens.size(); i += 6) tokens[i] = static_cast<Token>(i / 6);
  Sequence sequence = trial.sequence(tokens);
  trial.feed(sequence, 180);
}

TEST_F(PlanExperts, WithManyTokensEach) { check(shape_of(Q4_K::kFormat, 256, 3, 4), {300}); }

TEST_F(PlanExperts, DecodeToTheSameBitsAloneAndAmongOthers) {
  const Plan plan = routed_plan(two_layers());
  Trial trial(plan, device_, {.kv_pages = 70, .threads = 3}), lone(plan, device_, {.kv_pages = 70, .threads = 1});
  std::vector<Sequence> sequences;
  std::vector<Trial::Logits> alone;
  for (Token i = 0; i < 70; ++i) {
    const std::vector<Token> tokens = {100 - i, i};
    Sequence twin = lone.sequence(tokens);
    lone.feed(twin, 1);
    alone.push_back(lone.step({{&twin, 1}})[0]);
    trial.feed(sequences.emplace_back(trial.sequence(tokens)), 1);
  }
  for (const int count : {2, 9, 70}) {
    std::vector<Feed> feeds;
    for (Sequence& sequence : std::span(sequences).first(count)) {
      sequence.position = 1;
      feeds.push_back({&sequence, 1});
    }
    const auto together = trial.step(feeds);
    for (int i = 0; i < count; ++i) EXPECT_TRUE(together[i] == alone[i]) << "sequence " << i << " of " << count;
  }
}

TEST_F(PlanExperts, SkipTokensThatNeedNoLogits) {
  Trial trial(routed_plan(two_layers()), device_);
  Sequence sequence = trial.random_sequence(41);
  for (const Feed& feed : {Feed{&sequence, 20, 0}, {&sequence, 1, 0}, {&sequence, 20, 1}}) trial.step({feed});
}

// Each score has one term, so ties are exact in any order of summation. A period of 1 makes all scores zero.
TEST_F(PlanExperts, TieInFavourOfTheLowest) {
  for (const auto& [used, experts] : {std::pair{2, 4}, {6, 20}, {8, 130}}) {
    Plan plan = routed_plan(shape_of(Q8_0::kFormat, 96, used, experts));
    for (const int period : {1, 3, 37}) {
      SCOPED_TRACE(fmt::format("{} of {} experts, whose scores repeat after {}", used, experts, period));
      set_router(mixture(plan),
                 [&](int expert, int i) { return i == 7 ? static_cast<float>(expert % period) / 8 : 0; });
      Trial(plan, device_).run({19, 1, 1});
    }
  }
}

TEST_F(PlanExperts, WithScoresPastTheRangeOfExp) {
  Plan plan = random_plan(shape_of(F16::kFormat, 96, 3, 5), random_);
  for (float& bias : mixture(plan).router.bias) bias += 100;
  Trial(plan, device_).run({19, 1});
}

TEST_F(PlanExperts, GiveNanForOneNanScore) {
  for (const int expert : {0, 5, 8}) {
    Plan plan = routed_plan(shape_of(Q4_0::kFormat, 96, 2, 9));
    fill_row(mixture(plan).router.weights, expert, 0xff);
    Trial trial(plan, device_);
    Sequence sequence = trial.random_sequence(20);
    EXPECT_TRUE(is_nan(std::exchange(sequence.expected, {}))) << "on the reference, for expert " << expert;
    for (const int tokens : {19, 1}) EXPECT_TRUE(is_nan(trial.step({{&sequence, tokens}})[0])) << "expert " << expert;
  }
}

TEST_F(PlanExperts, KeepNanFromANeighbour) {
  const Plan plan = routed_plan(two_layers());
  fill_row(plan.token_embedding, 0, 0xff);
  Trial trial(plan, device_);
  Sequence spoilt = trial.sequence({0, 0, 0, 0, 0, 0}), clean = trial.sequence({1, 2, 3, 4, 5, 6});
  spoilt.expected.clear();
  for (const int tokens : {5, 1}) EXPECT_TRUE(is_nan(trial.step({{&spoilt, tokens}, {&clean, tokens}})[0]));
}

}  // namespace
}  // namespace quern::test
