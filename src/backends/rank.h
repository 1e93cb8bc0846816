// The order in which top-k and sampling take values, for the host and the GPU.
#pragma once

#ifndef __METAL_VERSION__
#include <cmath>
#endif

#include "formats/scales.h"

namespace quern {

// An integer above 0 that orders as the float does. Both zeros have one rank, and every NaN the highest.
QUERN_PORTABLE uint32_t rank_of(float value) {
#ifdef __CUDA_ARCH__
  const uint32_t bits = __float_as_uint(value + 0.F);  // a GPU's sums have only one NaN
#elif defined(__METAL_VERSION__)
  const uint32_t own = as_type<uint32_t>(value), magnitude = own & 0x7fffffff;  // a sum would lose subnormals
  const uint32_t bits = magnitude > 0x7f800000 ? 0x7fffffff : magnitude == 0 ? 0 : own;
#else
  const uint32_t bits = std::isnan(value) ? 0x7fffffff : __builtin_bit_cast(uint32_t, value + 0.F);
#endif
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000;
}

QUERN_PORTABLE float value_of_rank(uint32_t rank) {
  return float_from_bits(rank >> 31 != 0 ? rank & 0x7fffffff : ~rank);
}

// A rank and where it is in its row. Among equal ranks, the lowest index has the highest key.
using RankKey = uint64_t;

QUERN_PORTABLE RankKey key_of(uint32_t rank, uint32_t index) { return RankKey{rank} << 32 | ~index; }
QUERN_PORTABLE uint32_t index_of(RankKey key) { return ~static_cast<uint32_t>(key); }

}  // namespace quern
