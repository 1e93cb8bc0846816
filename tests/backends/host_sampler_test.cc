#include "backends/host_sampler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "selftest/random_weights.h"

namespace quern::test {
namespace {

// The stages as Sampling describes them, one after another on sorted logits.
float floor_by_sorting(std::vector<float> kept, const Sampling& sampling) {
  std::sort(kept.begin(), kept.end(), std::greater{});
  const auto keep_from = [&](float floor) { std::erase_if(kept, [&](float logit) { return logit < floor; }); };
  const auto odds = [&](float logit) { return std::exp(static_cast<double>(logit) - kept.front()); };

  if (sampling.top_k > 0) keep_from(kept[std::min<size_t>(sampling.top_k, kept.size()) - 1]);
  std::vector<double> sums(kept.size());
  std::transform_inclusive_scan(kept.begin(), kept.end(), sums.begin(), std::plus{}, odds);
  keep_from(kept[std::lower_bound(sums.begin(), sums.end(), sampling.top_p * sums.back()) - sums.begin()]);
  while (odds(kept.back()) < sampling.min_p) kept.pop_back();
  return kept.back();
}

Token draw_by_sorting(const std::vector<float>& logits, const Draw& draw) {
  const float floor = floor_by_sorting(logits, draw.sampling);
  const float highest = *std::max_element(logits.begin(), logits.end());
  std::vector<float> scores(logits.size(), -INFINITY);
  for (Token token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] >= floor) scores[token] = draw_score(logits[token], highest, token, draw.position, draw.sampling);
  }
  return static_cast<Token>(std::max_element(scores.begin(), scores.end()) - scores.begin());
}

TEST(HostSampler, AgreesWithSorting) {
  RandomWeights random(6);
  for (int trial = 0; trial < 5000; ++trial) {
    std::vector<float> logits = random.vector(1 + trial % 97, 0, 2);
    if (trial % 2 == 0) {
      for (float& logit : logits) logit = std::round(logit);  // makes ties
    }
    const Draw draw{{.top_k = trial % 5 * 7,
                     .top_p = std::min(1.F, static_cast<float>(trial % 7) * 0.1873F),
                     .min_p = static_cast<float>(trial % 3) * 0.04F,
                     .temperature = 50},
                    trial};
    const Token expected = draw_by_sorting(logits, draw);
    ASSERT_EQ(draw_on_host(logits, draw), expected) << "trial " << trial;
  }
}

TEST(HostSampler, FollowsTheSoftmaxOverPositionsAndOverSeeds) {
  constexpr int kDraws = 100'000;
  const std::vector<double> shares = {0.5, 0.001, 0.2, 0.049, 0.25};
  for (const bool vary_seed : {false, true}) {
    std::vector<int> counts(shares.size());
    std::vector<float> logits(shares.size());
    Draw draw{{.top_k = 0, .top_p = 1, .min_p = 0, .temperature = 2}};
    for (int i = 0; i < kDraws; ++i) {
      std::transform(shares.begin(), shares.end(), logits.begin(), [](double share) { return 2 * std::log(share); });
      draw.position = vary_seed ? 0 : i;
      draw.sampling.seed = vary_seed ? i : 0;
      ++counts.at(draw_on_host(logits, draw));
    }
    for (size_t token = 0; token < shares.size(); ++token) {
      const double mean = kDraws * shares[token];
      EXPECT_NEAR(counts[token], mean, 4 * std::sqrt(mean * (1 - shares[token]))) << "token " << token;
    }
  }
}

TEST(HostSampler, IsGreedyAtATinyTemperature) {
  std::vector<float> logits = {1, 3, 2.999F};
  EXPECT_EQ(draw_on_host(logits, {{.temperature = 1e-45F}}), 1);
}

}  // namespace
}  // namespace quern::test
