// Multiplies by an operand in shared memory. On Hopper a warpgroup does them together, and elsewhere each warp alone.
#pragma once

#include <bit>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <tuple>

#include "backends/cuda/copies.cuh"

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
  __device__ explicit SharedOperand(const void* first_block) : address_(shared_address(first_block) / 16) {}

  // The matrix descriptor for 16 terms of the sum.
  __device__ uint64_t descriptor(int step, int first_column = 0) const {
    const uint32_t offset = 2 * step * kSumStride + first_column / 8 * kColumnStride;
    return uint64_t{kColumnStride / 16} << 32 | (address_ + (offset / 16 + (kSumStride / 16 << 16)));
  }

  // 16 terms of 16 columns as mma takes them: both halves of the terms, for each half of the columns.
  template <Major kMajor>
  __device__ uint4 load(int step, int first_column) const {
    const uint32_t lane = lane_index();
    const uint32_t row = 16 * (address_ + lane % 8) + lane / 8 % 2 * kSumStride + lane / 16 * kColumnStride +
                         (2 * step * kSumStride + first_column / 8 * kColumnStride);
    uint4 m;
    if constexpr (kMajor == Major::K) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                   : "r"(row));
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                   : "r"(row));
    }
    return m;
  }

 private:
  uint32_t address_;
};

// sums (16 x 2 kSums) += a (16 x 16, in registers) times a step of b. Each run of four sums is laid out as mma's are.
template <Major kMajor, int kSums, class Operand>
__device__ __forceinline__ void warp_mma(float (&sums)[kSums], const uint32_t (&a)[4], Operand b, int step) {
#pragma unroll
  for (int i = 0; i < kSums; i += 8) {
    const uint4 terms = b.template load<kMajor>(step, 2 * i);
    mma(reinterpret_cast<float(&)[4]>(sums[i]), a, terms.x, terms.y);
    mma(reinterpret_cast<float(&)[4]>(sums[i + 4]), a, terms.z, terms.w);
  }
}

template <int kSums, Major kMajor>
using GroupOperation = std::tuple_element_t<
    std::countr_zero(unsigned{kSums}) - 3,
    std::tuple<wgmma::MMA_64x16x16_F32F16F16_RS<Major::K, kMajor>, wgmma::MMA_64x32x16_F32F16F16_RS<Major::K, kMajor>,
               wgmma::MMA_64x64x16_F32F16F16_RS<Major::K, kMajor>, wgmma::MMA_64x128x16_F32F16F16_RS<Major::K, kMajor>,
               wgmma::MMA_64x256x16_F32F16F16_RS<Major::K, kMajor>>>;

// Starts the same for the 64 rows of a warpgroup, from sum kFirst on.
template <Major kMajor, int kFirst = 0, int kSums, class Operand>
__device__ __forceinline__ void group_mma(float (&sums)[kSums], const uint32_t (&a)[4], Operand b, int step) {
  if constexpr (kIsHopper) {
    constexpr int kCount = std::bit_floor(unsigned{kSums - kFirst});
    [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
      GroupOperation<kCount, kMajor>::fma(a[0], a[1], a[2], a[3], b.descriptor(step, 2 * kFirst),
                                          sums[kFirst + kIndex]...);
    }
    (std::make_integer_sequence<int, kCount>{});
    if constexpr (kFirst + kCount < kSums) group_mma<kMajor, kFirst + kCount>(sums, a, b, step);
  } else {
    warp_mma<kMajor>(sums, a, b, step);
  }
}

// The same with `a` in shared memory. Step 0 starts the sums anew.
template <int kSums, class Operand>
__device__ __forceinline__ void group_mma(float (&sums)[kSums], Operand a, Operand b, int step) {
  if constexpr (kIsHopper) {
    static_assert(kSums == 32 || kSums == 64);
    using Operation = std::conditional_t<kSums == 32, wgmma::MMA_64x64x16_F32F16F16_SS<Major::K, Major::K>,
                                         wgmma::MMA_64x128x16_F32F16F16_SS<Major::K, Major::K>>;
    [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
      Operation::fma(a.descriptor(step), b.descriptor(step), sums[kIndex]..., static_cast<wgmma::ScaleOut>(step > 0));
    }
    (std::make_integer_sequence<int, kSums>{});
  } else {
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] = step > 0 ? sums[i] : 0;
    const uint4 rows = a.template load<Major::K>(step, threadIdx.x / kWarpSize % kGroupWarps * 16);
    warp_mma<Major::K>(sums, {rows.x, rows.z, rows.y, rows.w}, b, step);
  }
}

// Keeps the compiler from moving work on these registers across the start or the end of a multiply.
template <class T, int kCount>
__device__ __forceinline__ void pin(T (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if constexpr (std::is_array_v<T>) {
      pin(registers[i]);
    } else if constexpr (kIsHopper) {
      cute::warpgroup_fence_operand(registers[i]);
    }
  }
}

// Runs the group_mma calls of `issue`, and waits for their sums. Other warpgroups fill the tensor cores meanwhile.
// Don't leave a multiply running across a branch: ptxas 13.0 then reuses its operand registers.
template <int kSums, class Issue>
__device__ __forceinline__ void multiply_and_wait(float (&sums)[kSums], Issue issue) {
  pin(sums);
  if constexpr (kIsHopper) cute::warpgroup_arrive();
  issue();
  if constexpr (kIsHopper) cute::warpgroup_commit_batch(), cute::warpgroup_wait<0>();
  pin(sums);
}

}  // namespace quern::cuda
