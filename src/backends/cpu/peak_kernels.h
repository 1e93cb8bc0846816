// Loops that do nothing but read, or nothing but multiply, to measure what one core can.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/targets.h"

namespace quern::cpu {

constexpr size_t kPeakReadBytes = 4096;

struct PeakKernels {
  // A multiple of kPeakReadBytes.
  void (*read)(const std::byte* from, size_t bytes);
  // These take under a millisecond, and tell how many additions and multiplications they did.
  int64_t (*multiply_floats)();
  int64_t (*multiply_bytes)();
};

const PeakKernels& peak_kernels_for(Target target);

}  // namespace quern::cpu
