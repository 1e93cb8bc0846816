// The kernels of attention, as one table for each instruction set. They run on the calling thread and don't allocate.
#pragma once

#include <span>

#include "backends/cpu/layout.h"
#include "backends/cpu/targets.h"
#include "backends/executor.h"

namespace quern::cpu {

// One head's part of a page of the KV cache: keys as [element][position], then values as [position][element].
struct HeadPage {
  int head_size;

  [[nodiscard]] int value_stride() const { return round_up(head_size, kMaxLanes); }
  [[nodiscard]] size_t values_start() const { return static_cast<size_t>(head_size) * kPageTokens; }
  [[nodiscard]] size_t size() const { return values_start() + static_cast<size_t>(value_stride()) * kPageTokens; }
};

// Attention takes the context in segments that start at multiples of this, and merges their results in order.
constexpr int kSegmentTokens = 4 * kPageTokens;

// What turns a weighted sum of values into a softmax average: the highest score, and the weights' total.
struct SoftmaxState {
  float highest;
  float total;
};

// The attention of some queries to one segment of one head's cache.
struct SegmentAttention {
  HeadPage layout;
  std::span<const Half* const> pages;
  std::span<const Half* const> next_pages;  // at least one, likely to be attended to next
  const float* queries;                     // [query][element], already scaled
  std::span<const int> visible;  // how many of the segment's positions each query sees: at least 1, never falling
  float* scores;                 // scratch, [query][kSegmentTokens]
  float* sums;                   // [query][value_stride]
  SoftmaxState* states;
};

// A query's result from these never depends on which others share the call.
struct AttentionKernels {
  // Moves a key by about its rounding error, so that as halves it scores better with its token's `queries`.
  void (*steer_key)(std::span<float> key, std::span<const float> queries);
  void (*to_halves)(std::span<const float> values, Half* halves);
  void (*attend)(const SegmentAttention& attention);
  // Merges a later segment's result into an earlier one's. The length is a multiple of kMaxLanes.
  void (*merge)(std::span<float> sums, SoftmaxState& state, const float* later_sums, SoftmaxState later);
};

const AttentionKernels& attention_kernels_for(Target target);

}  // namespace quern::cpu
