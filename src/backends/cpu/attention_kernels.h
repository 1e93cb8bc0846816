// The kernels of attention, as one table for each instruction set. They run on the calling thread and don't allocate.
#pragma once

#include <limits>
#include <span>

#include "backends/cpu/head_page.h"
#include "backends/cpu/targets.h"

namespace quern::cpu {

// Attention takes the context in segments that start at multiples of this, and merges their results in order.
constexpr int kSegmentTokens = 4 * kPageTokens;

// What turns a weighted sum of values into a softmax average: the highest score, and the weights' total.
struct SoftmaxState {
  float highest = std::numeric_limits<float>::lowest();  // finite, so that seeing nothing makes no NaN
  float total = 0;
};

// How a query sees a segment. Positions count from the start of the segment's first page.
struct QueryView {
  int first, end;  // which may be equal
  float position, alibi_slope;
  const float* mask;  // terms from position 0 on, of which those in sight are set; or null
};

// The attention of some queries to one segment of one head's cache.
struct SegmentAttention {
  static constexpr int kExpandedRows = Q8_0::kBlockWeights;

  HeadPage layout;
  std::span<const std::byte* const> pages;       // at least one
  std::span<const std::byte* const> next_pages;  // the same, likely to be attended to next
  int first, end;                                // what any query sees, and so the cache has
  const float* queries;                          // [query][element], already scaled
  std::span<const QueryView> views;
  float soft_cap;
  float* scores;    // scratch, [query][kSegmentTokens]
  float* expanded;  // scratch for Q8_0, with kExpandedRows rows of keys or of values
  float* sums;      // [query][value_stride]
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
