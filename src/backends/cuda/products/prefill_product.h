// The prefill product, for a stand-alone call.
#pragma once

#include "backends/cuda/prefill/prefill.h"
#include "backends/cuda/products/caller.h"

namespace quern::cuda {

struct alignas(16) TokenOutput {
  int64_t offset;  // in the caller's tensor
  float unscale;
  bool exists;
};

void multiply(const Launch& launch, const CallerProduct& product, Operands input, const TokenOutput* outputs);

}  // namespace quern::cuda
