#pragma once

#include <vector>

#include "backends/cpu/attention_kernels.h"

namespace quern::cpu {

// Rounds keys and values into the cache. One thread may use it at a time.
class PageWriter {
 public:
  explicit PageWriter(Target target) : kernels_(&attention_kernels_for(target)) {}

  // `page` is the one that holds the position.
  void write(HeadPage layout, std::byte* page, int position, std::span<const float> key, std::span<const float> value);

 private:
  const AttentionKernels* kernels_;
  std::vector<Half> halves_;
};

}  // namespace quern::cpu
