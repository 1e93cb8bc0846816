#include "backends/host_sampler.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <numeric>
#include <vector>

namespace quern {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// The k-th highest logit. The floor soon rises past most of them, so this is close to one pass.
float top_k_floor(std::span<const float> logits, size_t k) {
  std::vector<float> kept;
  const auto keep_k = [&] {
    std::nth_element(kept.begin(), kept.begin() + (k - 1), kept.end(), std::greater{});
    kept.resize(k);
    return kept.back();
  };
  float floor = -kInfinity;
  for (const float logit : logits) {
    if (logit < floor) continue;
    kept.push_back(logit);
    if (kept.size() == 2 * k) floor = keep_k();
  }
  return keep_k();
}

uint64_t mass_of(std::span<const float> logits, float highest) {
  return std::transform_reduce(logits.begin(), logits.end(), uint64_t{0}, std::plus{},
                               [&](float logit) { return relative_mass(logit, highest); });
}

// The highest floor that keeps `mass`. Each round halves the candidates, so the time is linear.
float mass_floor(std::span<float> candidates, float highest, uint64_t mass) {
  while (candidates.size() > 1) {
    const size_t half = candidates.size() / 2;
    std::nth_element(candidates.begin(), candidates.begin() + half, candidates.end(), std::greater{});
    const uint64_t upper_mass = mass_of(candidates.first(half), highest);
    if (upper_mass >= mass) {
      candidates = candidates.first(half);
    } else {
      candidates = candidates.subspan(half);
      mass -= upper_mass;
    }
  }
  return candidates.front();
}

// The lowest logit that survives top-k, top-p and min-p.
float survivors_floor(std::span<const float> logits, float highest, const Sampling& sampling) {
  const bool has_top_k = sampling.top_k > 0 && sampling.top_k < std::ssize(logits);
  const float k_floor = has_top_k ? top_k_floor(logits, sampling.top_k) : -kInfinity;
  const float floor = std::clamp(min_p_floor(highest, sampling), k_floor, highest);
  if (sampling.top_p >= 1) return floor;

  // What min-p drops counts towards top-p's total, but can't be its floor.
  uint64_t total = 0;
  std::vector<float> candidates;
  for (const float logit : logits) {
    if (logit >= k_floor) total += relative_mass(logit, highest);
    if (logit >= floor) candidates.push_back(logit);
  }
  return mass_floor(candidates, highest, top_p_mass(total, sampling));
}

}  // namespace

Token draw_on_host(std::span<float> logits, const Draw& draw) {
  const Sampling& sampling = draw.sampling;
  for (const auto [token, count] : draw.seen) logits[token] = penalized(logits[token], count, sampling);

  Token best = kNoToken;
  float highest = -kInfinity;
  for (Token token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] <= highest) continue;
    if (!std::isfinite(logits[token])) return kNoToken;
    best = token;
    highest = logits[token];
  }
  if (best == kNoToken || sampling.temperature <= 0) return best;

  const float floor = survivors_floor(logits, highest, sampling);
  float best_score = -kInfinity;
  for (Token token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] < floor) continue;
    const float score = draw_score(logits[token], highest, token, draw.position, sampling);
    if (score > best_score) {
      best = token;
      best_score = score;
    }
  }
  return best;
}

}  // namespace quern
