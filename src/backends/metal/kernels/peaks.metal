// Kernels that run the device at its limits, for `quern bench --ops`. Their results are stored only if they take a
// value that they hardly will, so that the work is neither dropped nor slowed.
#pragma once

#include "backends/metal/kernels/views.metal"

namespace quern {
namespace msl {

inline void peak_read(constant PeakArguments& call, Thread self) {
  device uint4* from = reinterpret_cast<device uint4*>(call.from) + long(self.group) * self.threads * kPeakReads;
  uint4 bits = uint4(0U);
  QUERN_UNROLL
  for (int i = 0; i < kPeakReads; ++i) bits ^= from[i * self.threads + self.index()];
  if ((bits.x ^ bits.y ^ bits.z ^ bits.w) == 0x9e3779b9U) *call.sink = 1;
}

inline void peak_multiply(constant PeakArguments& call, Thread self) {
  constexpr int kChains = 8;
  simdgroup_float8x8 factors = make_filled_simdgroup_matrix<float, 8, 8>(float(self.group)), sums[kChains];
  QUERN_UNROLL
  for (int i = 0; i < kChains; ++i) sums[i] = make_filled_simdgroup_matrix<float, 8, 8>(float(i));
  for (int turn = 0; turn < kPeakProducts / kChains; ++turn) {
    QUERN_UNROLL
    for (int i = 0; i < kChains; ++i) simdgroup_multiply_accumulate(sums[i], factors, factors, sums[i]);
  }
  threadgroup float* results = self.memory + self.simdgroup * kChains * 64;
  QUERN_UNROLL
  for (int i = 0; i < kChains; ++i) simdgroup_store(sums[i], results + 64 * i, 8);
  simdgroup_barrier(mem_flags::mem_threadgroup);
  if (results[self.lane * kChains * 2] < 0) *call.sink = 1;
}

}  // namespace msl
}  // namespace quern

QUERN_KERNEL(peak_read, PeakArguments)
QUERN_KERNEL(peak_multiply, PeakArguments)
