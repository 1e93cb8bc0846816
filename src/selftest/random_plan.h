#pragma once

#include <vector>

#include "backends/plan.h"
#include "selftest/random_weights.h"

namespace quern::test {

// The defaults are a small Llama.
struct PlanShape {
  // Taken in turn, round and round: token and position embeddings; query, key, value, attention output, gate, up
  // and down of each layer; output.
  std::vector<Format> formats = {F16::kFormat};
  int width = 256;
  int vocabulary = 301;
  int layers = 1;  // each is an attention step and a feed-forward step
  int heads = 4;
  int kv_heads = 2;
  int head_size = 64;
  int hidden = 512;
  NormKind norm = NormKind::kRms;
  bool biases = false;
  bool head_norms = false;
  RopeLayout rope = RopeLayout::kAdjacent;
  double rotated_share = 1;  // of each head
  int positions = 0;         // rows of the position embedding, or 0 for none
  bool gated = true;
  Activation activation = Activation::kSilu;
  bool tied = false;
  // If there are experts, they take the place of each feed-forward step. A large bias makes all tokens pick the same.
  int experts = 0, used = 0;
  Format router = F32::kFormat;
};

// For a build with few formats.
inline Format or_q4_0(Format format) { return find_format(static_cast<uint32_t>(format)) ? format : Q4_0::kFormat; }

// A plan whose queries, keys, values and logits have a root mean square near 1. Its attention is peaked and each step
// outweighs the embedding, so that a fault in any part shows in the logits.
Plan random_plan(const PlanShape& shape, RandomWeights& random);

}  // namespace quern::test
