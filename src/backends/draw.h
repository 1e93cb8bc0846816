// The arithmetic of sampling that all backends share, so that a seed means the same on each.
//
// A draw penalizes the logits, drops tokens by top-k, top-p and min-p at temperature 1, and takes the survivor with
// the highest draw_score, the lowest id among equals. That is the Gumbel-max method: it needs no sort and no
// running sum, so it parallelizes and has one answer.
#pragma once

#include <cmath>
#include <span>

#include "formats/block.h"
#include "quern/sampling.h"

namespace quern {

// What a draw gives when a logit is NaN or +infinity, or none is finite.
constexpr Token kNoToken = -1;

struct TokenCount {
  Token token;
  int count;

  bool operator==(const TokenCount&) const = default;
};

struct Draw {
  Sampling sampling;
  int position = 0;                  // of the token to be drawn; with the seed, it selects the noise
  std::span<const TokenCount> seen;  // distinct tokens to penalize
};

QUERN_PORTABLE float penalized(float logit, int count, const Sampling& sampling) {
  const float scaled = logit > 0 ? logit / sampling.repeat_penalty : logit * sampling.repeat_penalty;
  return scaled - (static_cast<float>(count) * sampling.frequency_penalty + sampling.presence_penalty);
}

// A token's probability relative to the likeliest one's, in fixed point so that sums don't depend on their order.
QUERN_PORTABLE uint64_t relative_mass(float logit, float highest) {
  return static_cast<uint64_t>(expf(logit - highest) * 0x1p32F);
}

// The mass that top-p must keep out of `total`.
QUERN_PORTABLE uint64_t top_p_mass(uint64_t total, const Sampling& sampling) {
  const auto mass = static_cast<uint64_t>(static_cast<double>(total) * sampling.top_p);
  return mass > 0 ? mass : 1;
}

// The lowest logit that min-p keeps.
QUERN_PORTABLE float min_p_floor(float highest, const Sampling& sampling) { return highest + logf(sampling.min_p); }

// SplitMix64's output function.
QUERN_PORTABLE uint64_t scramble(uint64_t bits) {
  bits += 0x9e3779b97f4a7c15ULL;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ULL;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111ebULL;
  return bits ^ bits >> 31;
}

// For a temperature above 0.
QUERN_PORTABLE float draw_score(float logit, float highest, Token token, int position, const Sampling& sampling) {
  const uint64_t counter = static_cast<uint64_t>(position) << 32 | static_cast<uint32_t>(token);
  const uint64_t bits = scramble(scramble(sampling.seed) ^ counter);
  // Small values decide the draw, so they are the ones that keep their precision.
  const float uniform = (static_cast<float>(bits >> 24) + 0.5F) * 0x1.fffffcp-41F;
  return (logit - highest) / sampling.temperature - logf(-log1pf(-uniform));
}

}  // namespace quern
