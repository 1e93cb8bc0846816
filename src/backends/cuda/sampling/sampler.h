#pragma once

#include "backends/cuda/launch.h"
#include "backends/cuda/stage.h"

namespace quern::cuda {

// A Draw whose data is on the device.
struct DrawTask {
  Sampling sampling;
  int position;
  int row;  // of the logits
  int first_seen, seen_count;
  int answer;  // its place in DrawArguments::answers

  bool operator==(const DrawTask&) const = default;
};

constexpr int kMaxDrawParts = 256;

// What the blocks that share a row tell each other. Its counts and sums are zero between draws.
struct DrawState {
  static constexpr int kMaxListed = 8192;

  unsigned long long mass, best;
  uint64_t finished_parts;
  uint32_t listed;
  uint2 tops[kMaxDrawParts];
  Token list[kMaxListed];  // the first tokens of those runs of four in which one may be kept
};

struct DrawArguments {
  const TokenCount* seen;
  float* logits;           // overwritten
  int stride, vocabulary;  // the stride is whole tiles of rows
  DrawState* states;       // one for each row
  Token* answers;          // on the host
  Token* drawn;            // the same on the device, for the next step
};

// The tasks are on the device.
void draw_tokens(const Launch& launch, const DrawArguments& arguments, std::span<const DrawTask> tasks);

}  // namespace quern::cuda
