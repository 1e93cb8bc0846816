#pragma once

#include <cstdint>

namespace quern {

using Token = int32_t;

// How the next token is chosen. The stages apply in the order of these fields.
struct Sampling {
  int penalty_window = 64;      // how many of the latest tokens the penalties see
  float repeat_penalty = 1;     // divides a seen token's positive logit, multiplies a negative one
  float frequency_penalty = 0;  // subtracted once for each time that a token was seen
  float presence_penalty = 0;   // subtracted once from a seen token
  int top_k = 40;               // keeps the k highest logits and their ties; 0 keeps all
  float top_p = 0.95F;          // keeps the highest logits that hold this share of what is left, and their ties
  float min_p = 0.05F;          // keeps tokens at least this likely, relative to the likeliest
  float temperature = 0.8F;     // 0 is greedy: the highest logit, and the lowest id among equals
  uint64_t seed = 0;

  bool operator==(const Sampling&) const = default;
};

}  // namespace quern
