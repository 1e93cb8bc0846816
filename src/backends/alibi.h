// The one definition of ALiBi's slopes, for the host and the GPU.
#pragma once

#ifndef __METAL_VERSION__
#include <cmath>
#endif

#include "formats/scales.h"

namespace quern {

// As alibi() in quern/operations.h defines it, and 0 for a max_bias of 0.
QUERN_PORTABLE float alibi_slope(float max_bias, int64_t head, int64_t heads) {
  if (max_bias == 0) return 0;
#ifdef __CUDA_ARCH__
  const int power = 63 - __clzll(heads);
#elif defined(__METAL_VERSION__)
  const int power = 63 - static_cast<int>(metal::clz(heads));
#else
  const int power = 63 - __builtin_clzll(heads);
#endif
  const int64_t whole = int64_t{1} << power;
  const int64_t half_steps = head < whole ? 2 * (head + 1) : 2 * (head - whole) + 1;
  const float half_step = float_from_bits(static_cast<uint32_t>(126 - power) << 23);  // 1 / (2 * whole)
  const float exponent = -max_bias * (static_cast<float>(half_steps) * half_step);
#ifdef __METAL_VERSION__
  return metal::exp2(exponent);
#else
  return exp2f(exponent);
#endif
}

}  // namespace quern
