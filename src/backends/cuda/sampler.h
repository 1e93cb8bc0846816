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

struct Candidate {
  float logit;
  Token token;
};

struct DrawArguments {
  const DrawTask* tasks;
  const TokenCount* seen;
  float* logits;  // overwritten
  int stride, vocabulary;
  Candidate* candidates;  // scratch space
  unsigned* arrivals;
};

// All but the tasks. `stride` is a multiple of 4.
DrawArguments allocate_sampler(Arena& arena, int vocabulary, int rows, int stride);

void draw_tokens(const Queue& queue, DrawArguments arguments, int tasks);

}  // namespace quern::cuda
