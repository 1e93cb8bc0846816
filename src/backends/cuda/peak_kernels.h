// Kernels that do nothing but move bytes, or nothing but multiply, to measure what a GPU can.
#pragma once

#include "backends/cuda/launch.h"

namespace quern::cuda {

// Copies a multiple of a MiB, or only reads it if `to` is null.
void sweep(const Launch& launch, std::byte* to, const std::byte* from, size_t bytes);
// Multiplies F16 by F16 for about a millisecond. Tells how many additions and multiplications that is.
double saturate_tensor_cores(const Launch& launch);

}  // namespace quern::cuda
