// Warp-level building blocks.
#pragma once

#include <cuda_fp16.h>

#include <utility>

#include "backends/cuda/form.h"
#include "backends/cuda/runtime.h"
#include "backends/cuda/stage.h"

// For a lambda that captures an array which must stay in registers.
#define QUERN_INLINE __attribute__((always_inline))

namespace quern::cuda {

constexpr unsigned kAllLanes = 0xffffffff;

// With QUERN_FRESH_THREAD_INDEX, it is read at each use. In a long loop, the compiler would otherwise work out all that
// follows from it beforehand, and spill that.
__device__ inline uint32_t thread_index() {
#ifdef QUERN_FRESH_THREAD_INDEX
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index < 1024);
  return index;
#else
  return threadIdx.x;
#endif
}

__device__ inline int lane_index() { return static_cast<int>(thread_index() % kWarpSize); }

// For a value that is the same in all lanes. Telling the compiler so makes branches on it far cheaper.
template <class T>
__device__ T uniform(T value) {
  return static_cast<T>(__shfl_sync(kAllLanes, static_cast<int>(value), 0));
}

__device__ inline int warp_index() { return uniform(static_cast<int>(thread_index() / kWarpSize)); }
// In a tensor-core fragment, the four lanes of a quad share a row.
__device__ inline int quad_index() { return static_cast<int>(thread_index() % kWarpSize / 4); }
__device__ inline int place_in_quad() { return thread_index() % 4; }

__device__ inline half2 as_half2(uint32_t bits) { return *reinterpret_cast<const half2*>(&bits); }
__device__ inline uint32_t as_bits(half2 pair) { return *reinterpret_cast<const uint32_t*>(&pair); }
__device__ inline uint32_t round_pair(float low, float high) { return as_bits(__floats2half2_rn(low, high)); }

__device__ inline float2 plus(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }

__device__ inline void add_without_waiting(float2* address, float2 values) {
  if constexpr (kIsHopper) {
    asm volatile("red.global.add.v2.f32 [%0], {%1,%2};" : : "l"(address), "f"(values.x), "f"(values.y));
  } else {
    atomicAdd(&address->x, values.x), atomicAdd(&address->y, values.y);
  }
}

__device__ inline uint32_t word_of(const uint4& vector, int index) {
  return index == 0 ? vector.x : index == 1 ? vector.y : index == 2 ? vector.z : vector.w;
}

// Calls body(i) for i below kCount, with i usable as a template argument.
template <int kCount, class Body>
__device__ __forceinline__ void unrolled(Body&& body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) QUERN_INLINE {
    (body(std::integral_constant<int, kIndex>{}), ...);
  }
  (std::make_integer_sequence<int, kCount>{});
}

// Over each aligned run of kLanes lanes.
template <int kLanes = kWarpSize, class T>
__device__ T lanes_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

template <int kLanes = kWarpSize>
__device__ float lanes_max(float value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

__device__ inline float fast_exp2(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

// sums (16 x 8) += a (16 x 16) b (16 x 8)
__device__ inline void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ inline void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" : : "l"(address)); }

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Barriers for some of a block's warps, numbered from 0. A warp that only signals doesn't wait.
__device__ inline void sync_threads(int threads, int barrier = 0) {
  asm volatile("bar.sync %0, %1;" : : "r"(barrier + 1), "r"(threads) : "memory");
}
__device__ inline void signal_threads(int threads, int barrier) {
  asm volatile("bar.arrive %0, %1;" : : "r"(barrier + 1), "r"(threads) : "memory");
}

// Adds one, and gives the earlier count. The caller then sees what all who came before it had written or seen.
__device__ inline uint64_t count_in(uint64_t& counter) {
  uint64_t earlier;
  asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;" : "=l"(earlier) : "l"(&counter) : "memory");
  return earlier;
}

// A word that vouches for all that its writer had written or seen.
__device__ inline void publish(uint64_t& word, uint64_t value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" : : "l"(&word), "l"(value) : "memory");
}
__device__ inline uint64_t read_published(const uint64_t& word) {
  uint64_t value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(&word) : "memory");
  return value;
}

// On Hopper, whole warpgroups can pass registers on to others.
template <int kLeft>
__device__ void give_up_registers() {
  if constexpr (kIsHopper) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(kLeft));
}
template <int kWanted>
__device__ void take_registers() {
  if constexpr (kIsHopper) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(kWanted));
}

// Lets a kernel have all of a multiprocessor's shared memory.
template <class Kernel>
void allow_all_shared_memory(Kernel* kernel, const Queue& queue) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, queue.shared_bytes()),
        "reserving shared memory");
}

}  // namespace quern::cuda
