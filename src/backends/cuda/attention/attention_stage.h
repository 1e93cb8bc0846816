// An attention step of a plan, as the kernels see it.
#pragma once

#include "backends/cuda/attention/cache_layout.h"

namespace quern::cuda {

constexpr int kMaxHeadSize = 128;

// An RMS norm over each head.
struct HeadNorm {
  const float* gain;  // null for no norm
  float epsilon;
};

struct Attention {
  std::byte* cache;
  CacheType cache_type;
  HeadNorm query_norm, key_norm;
  int heads, kv_heads, head_size;
  int padded_head_size;         // 64 or 128
  int key_start, value_start;   // in the input; queries start at 0
  int rope_start, split_pairs;  // in a token's rotations; how many pairs are half-split rather than adjacent
  float log2_scale;             // of the scores, for exp2
};

}  // namespace quern::cuda
