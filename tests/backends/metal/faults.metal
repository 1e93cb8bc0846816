// Kernels that go wrong, and GELU under fast math. Each thread has its own number of the output.
#include "backends/metal/kernels/activations.metal"
#include "backends/metal/kernels/views.metal"

namespace quern {
namespace msl {

inline device float* data_of(constant Walk& call) { return reinterpret_cast<device float*>(call.out.data); }

inline void read_ahead(constant Walk& call, Thread self) {
  data_of(call)[self.item()] = data_of(call)[self.item() + 1];
}

inline void read_group_memory(constant Walk& call, Thread self) {
  data_of(call)[self.item()] = self.memory[self.index()];
}

inline void sum_without_a_lane(constant Walk& call, Thread self) {
  if (self.lane != 7) data_of(call)[self.item()] = simd_sum(1.0F);
}

inline void barrier_without_a_simdgroup(constant Walk& /*call*/, Thread self) {
  if (self.simdgroup != 1) threadgroup_barrier(mem_flags::mem_threadgroup);
}

inline void load_without_a_lane(constant Walk& /*call*/, Thread self) {
  simdgroup_float8x8 matrix;
  if (self.lane != 7) simdgroup_load(matrix, self.memory, 8);
}

inline void load_from_two_places(constant Walk& /*call*/, Thread self) {
  simdgroup_float8x8 matrix;
  simdgroup_load(matrix, self.memory + self.lane / 16, 7);
}

inline void fast_gelu(constant Walk& call, Thread self) {
  data_of(call)[self.item()] = gelu(float4(data_of(call)[self.item()])).x;
}

}  // namespace msl
}  // namespace quern

QUERN_KERNEL(read_ahead, Walk)
QUERN_KERNEL(read_group_memory, Walk)
QUERN_KERNEL(sum_without_a_lane, Walk)
QUERN_KERNEL(barrier_without_a_simdgroup, Walk)
QUERN_KERNEL(load_without_a_lane, Walk)
QUERN_KERNEL(load_from_two_places, Walk)
QUERN_KERNEL(fast_gelu, Walk)
