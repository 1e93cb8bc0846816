// The tokens of a step, and the rows of floats that they have on their way through it.
#pragma once

#include <span>
#include <vector>

#include "backends/cpu/memory.h"
#include "backends/executor.h"

namespace quern::cpu {

struct TokenPlace {
  const SequenceStep* sequence;
  int position;
};

// A row for each token.
using Rows = std::span<float* const>;

class RowBuffer {
 public:
  // Returns `count` rows of `width` floats, with unknown contents.
  std::vector<float*>& resize(size_t count, size_t width) {
    // Rows a power of two apart would compete for the same few sets of the cache.
    constexpr size_t kLineFloats = kCacheLine / sizeof(float);
    const size_t stride = ((width + kLineFloats - 1) / kLineFloats | 1) * kLineFloats;
    auto* memory = memory_.reserve<float>(count * stride);
    rows_.resize(count);
    for (size_t row = 0; row < count; ++row) rows_[row] = memory + row * stride;
    return rows_;
  }

 private:
  Buffer memory_;
  std::vector<float*> rows_;
};

}  // namespace quern::cpu
