// Hopper's warpgroup multiply.
#pragma once

#include <cute/arch/mma_sm90_gmma.hpp>

#include "backends/cuda/primitives.cuh"

namespace quern::cuda {

namespace wgmma = cute::SM90::GMMA;

constexpr int kGroupWarps = 4;
constexpr int kGroupThreads = kGroupWarps * kWarpSize;
constexpr int kGroupRows = 64;

// Operands in shared memory are unswizzled 8 x 8 blocks of this size, which are free of bank conflicts as they are.
constexpr int kBlockBytes = 128;

// Which way a block's 16-byte rows run: along the sum, or along the result's columns.
using Major = wgmma::Major;

// The strides are in bytes, to the next block along the sum and along the result's columns.
template <uint32_t kSumStride, uint32_t kColumnStride>
class SharedOperand {
 public:
  __device__ explicit SharedOperand(const void* first_block)
      : address_(cute::cast_smem_ptr_to_uint(first_block) / 16) {}

  // The matrix descriptor for 16 terms of the sum.
  __device__ uint64_t step(int index) const {
    return uint64_t{kColumnStride / 16} << 32 | (address_ + (index * 2 * kSumStride / 16 + (kSumStride / 16 << 16)));
  }

 private:
  uint32_t address_;
};

// Starts sums (64 x 2 kSums) += a (64 x 16, in registers) b. Each run of four sums is laid out as mma's are.
template <Major kMajor, int kSums>
__device__ __forceinline__ void group_mma(float (&sums)[kSums], const uint32_t (&a)[4], uint64_t b) {
  using Operation =
      std::conditional_t<kSums == 16, wgmma::MMA_64x32x16_F32F16F16_RS<Major::K, kMajor>,
                         std::conditional_t<kSums == 32, wgmma::MMA_64x64x16_F32F16F16_RS<Major::K, kMajor>,
                                            wgmma::MMA_64x128x16_F32F16F16_RS<Major::K, kMajor>>>;
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    Operation::fma(a[0], a[1], a[2], a[3], b, sums[kIndex]...);
  }
  (std::make_integer_sequence<int, kSums>{});
}

template <Major kMajor>
__device__ __forceinline__ void group_mma(float (&sums)[128], const uint32_t (&a)[4], uint64_t b) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    wgmma::MMA_64x256x16_F32F16F16_RS<Major::K, kMajor>::fma(a[0], a[1], a[2], a[3], b, sums[kIndex]...);
  }
  (std::make_integer_sequence<int, 128>{});
}

// The same with `a` in shared memory.
template <int kSums>
__device__ __forceinline__ void group_mma(float (&sums)[kSums], uint64_t a, uint64_t b, bool accumulate) {
  static_assert(kSums == 32 || kSums == 64);
  using Operation = std::conditional_t<kSums == 32, wgmma::MMA_64x64x16_F32F16F16_SS<Major::K, Major::K>,
                                       wgmma::MMA_64x128x16_F32F16F16_SS<Major::K, Major::K>>;
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    Operation::fma(a, b, sums[kIndex]..., static_cast<wgmma::ScaleOut>(accumulate));
  }
  (std::make_integer_sequence<int, kSums>{});
}

// Keeps the compiler from moving work on these registers across the start or the end of a multiply.
template <class T, int kCount>
__device__ __forceinline__ void pin(T (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if constexpr (std::is_array_v<T>) {
      pin(registers[i]);
    } else {
      cute::warpgroup_fence_operand(registers[i]);
    }
  }
}

// Runs the group_mma calls of `issue`, and waits for their sums. Other warpgroups fill the tensor cores meanwhile.
// Don't leave a multiply running across a branch: ptxas 13.0 then reuses its operand registers.
template <int kSums, class Issue>
__device__ __forceinline__ void multiply_and_wait(float (&sums)[kSums], Issue issue) {
  pin(sums);
  cute::warpgroup_arrive();
  issue();
  cute::warpgroup_commit_batch();
  cute::warpgroup_wait<0>();
  pin(sums);
}

}  // namespace quern::cuda
