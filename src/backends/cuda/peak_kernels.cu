#include "backends/cuda/peak_kernels.h"
#include "backends/cuda/warpgroup.cuh"
#include "backends/draw.h"

namespace quern::cuda {
namespace {

constexpr int kSweepThreads = 256, kSweepVectors = 4;

constexpr int kGroups = 3, kSteps = 1000;
constexpr int kColumns = 128, kTerms = 16, kMultiplies = 8;  // of one step

// Nothing reads it, but the compiler can't drop work that may be written here.
__device__ float sink;

template <bool kWrites>
__global__ void __launch_bounds__(kSweepThreads) sweep_bytes(uint4* to, const uint4* from) {
  const size_t first = size_t{blockIdx.x} * kSweepThreads * kSweepVectors + threadIdx.x;
  uint4 vectors[kSweepVectors];
#pragma unroll
  for (int i = 0; i < kSweepVectors; ++i) vectors[i] = __ldg(from + first + i * kSweepThreads);
  uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < kSweepVectors; ++i) {
    if constexpr (kWrites) to[first + i * kSweepThreads] = vectors[i];
    bits ^= vectors[i].x ^ vectors[i].y ^ vectors[i].z ^ vectors[i].w;
  }
  if (!kWrites && bits == 1) sink = 1;
}

// Two numbers between -1 and 1. Zeros would draw less power, and so might run at a higher clock.
__device__ uint32_t random_pair(int index) { return static_cast<uint32_t>(scramble(index)) & 0xbbffbbff; }

__global__ void __launch_bounds__(kGroups* kGroupThreads) multiply_randomly() {
  constexpr int kWords = kColumns * kTerms * kMultiplies / 2;
  __shared__ __align__(kBlockBytes) uint32_t pairs[kWords];
  for (int i = threadIdx.x; i < kWords; i += blockDim.x) pairs[i] = random_pair(i);
  fence_for_hardware();
  __syncthreads();

  const SharedOperand<kBlockBytes, 2 * kMultiplies * kBlockBytes> b(pairs);
  uint32_t a[4];
  for (int i = 0; i < 4; ++i) a[i] = random_pair(4 * threadIdx.x + i);
  float sums[kColumns / 2] = {};
  for (int step = 0; step < kSteps; ++step) {
    multiply_and_wait(sums, [&]() QUERN_INLINE {
#pragma unroll
      for (int i = 0; i < kMultiplies; ++i) group_mma<Major::K>(sums, a, b, i);
    });
  }
  if (sums[0] == 1) sink = sums[1];
}

}  // namespace

void sweep(const Launch& launch, std::byte* to, const std::byte* from, size_t bytes) {
  const auto blocks = static_cast<unsigned>(bytes / (kSweepThreads * kSweepVectors * sizeof(uint4)));
  const auto kernel = to != nullptr ? sweep_bytes<true> : sweep_bytes<false>;
  kernel<<<blocks, kSweepThreads, 0, launch.stream()>>>(reinterpret_cast<uint4*>(to),
                                                        reinterpret_cast<const uint4*>(from));
  check(cudaGetLastError(), "launching a sweep over memory");
}

double saturate_tensor_cores(const Launch& launch) {
  multiply_randomly<<<launch.multiprocessors(), kGroups * kGroupThreads, 0, launch.stream()>>>();
  check(cudaGetLastError(), "launching the tensor cores' test");
  return 2.0 * launch.multiprocessors() * kGroups * kSteps * kMultiplies * kGroupRows * kColumns * kTerms;
}

}  // namespace quern::cuda
