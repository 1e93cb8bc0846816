#pragma once

#include "backends/cuda/runtime.h"
#include "backends/cuda/stage.h"

namespace quern::cuda {

// A Draw whose data is on the device.
struct DrawTask {
  Sampling sampling;
  int position;
  int row;  // of the logits
  int first_seen, seen_count;
  Token* answer;
};

// A block's 32-bit bins can add up the weights of 2^16 - 1 tokens.
constexpr int kMaxVocabulary = 491520;

struct DrawArguments {
  const DrawTask* tasks;
  const TokenCount* seen;
  float* logits;           // overwritten
  int stride, vocabulary;  // the stride is a multiple of 4
};

void draw_tokens(const Queue& queue, const DrawArguments& arguments, int tasks);

}  // namespace quern::cuda
