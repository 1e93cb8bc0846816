// An attention stage for one token of each of many sequences, as kernels of its own. A sequence's results are the bits
// that the decode kernel gives, with the low byte of each float cleared, as its readers see them.
#pragma once

#include "backends/cuda/launch.h"
#include "backends/cuda/stage.h"

namespace quern::cuda {

constexpr int kMaxWideAttentionTokens = 256;

struct WideAttention {
  Attention attention;
  Batch batch;
  float* input;   // a row of projected queries, keys and values for each token
  float* output;  // and one of heads * head_size results
  int stride;     // of both, a multiple of 4
  float* splits;  // room for wide_split_floats() for each token
};

int wide_split_floats(const Attention& attention, int multiprocessors);

// `slots` is the host's copy of the batch's. The kernels may start before the previous one ends (overlap.cuh), and then
// read the batch's slots and pages, and the cache's earlier positions.
void attend_wide(const Launch& launch, const WideAttention& stage, std::span<const TokenSlot> slots);

}  // namespace quern::cuda
