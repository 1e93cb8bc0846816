// Warp-level building blocks.
#pragma once

#include <cuda_fp16.h>
#include <cutlass/arch/barrier.h>

#include <utility>

#include "backends/cuda/runtime.h"
#include "backends/cuda/stage.h"

// For a lambda that captures an array which must stay in registers.
#define QUERN_INLINE __attribute__((always_inline))

namespace quern::cuda {

constexpr unsigned kAllLanes = 0xffffffff;

using Barrier = cutlass::arch::ClusterTransactionBarrier;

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

__device__ inline int warp_index() { return uniform(static_cast<int>(threadIdx.x / kWarpSize)); }
// In a tensor-core fragment, the four lanes of a quad share a row.
__device__ inline int quad_index() { return static_cast<int>(thread_index() % kWarpSize / 4); }
__device__ inline int place_in_quad() { return thread_index() % 4; }

__device__ inline half2 as_half2(uint32_t bits) { return *reinterpret_cast<const half2*>(&bits); }
__device__ inline uint32_t as_bits(half2 pair) { return *reinterpret_cast<const uint32_t*>(&pair); }
__device__ inline uint32_t round_pair(float low, float high) { return as_bits(__floats2half2_rn(low, high)); }

__device__ inline float2 plus(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }

__device__ inline void add_without_waiting(float2* address, float2 values) {
  asm volatile("red.global.add.v2.f32 [%0], {%1,%2};" : : "l"(address), "f"(values.x), "f"(values.y));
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

// L2 eviction policies, as CuTe's CacheHintSm90 encodes them.
enum class Reuse : uint64_t { kNormal = 0x1000000000000000, kNone = 0x12F0000000000000 };

// Copies to shared memory in the background. The bytes count toward what `arrived` expects.
__device__ inline void bulk_copy(void* to, const void* from, uint32_t bytes, const Barrier& arrived,
                                 Reuse reuse = Reuse::kNormal) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
      :
      : "r"(cute::cast_smem_ptr_to_uint(to)), "l"(from), "r"(bytes), "r"(cute::cast_smem_ptr_to_uint(&arrived)),
        "l"(static_cast<uint64_t>(reuse))
      : "memory");
}

__device__ inline void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" : : "l"(address)); }

__device__ inline void prefetch_to_l2(const void* from, uint32_t bytes, Reuse reuse = Reuse::kNormal) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;"
               :
               : "l"(from), "r"(bytes), "l"(static_cast<uint64_t>(reuse)));
}

// Lets a kernel have all of a multiprocessor's shared memory.
template <class Kernel>
void allow_all_shared_memory(Kernel* kernel, const Queue& queue) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, queue.shared_bytes()),
        "reserving shared memory");
}

}  // namespace quern::cuda
