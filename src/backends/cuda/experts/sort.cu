// A counting sort in one block. The order among an expert's tokens varies, but no token's result depends on it.
#include "backends/cuda/experts/sort.h"

#include <cub/block/block_scan.cuh>

#include "backends/cuda/experts/ids.cuh"
#include "backends/cuda/overlap.cuh"

namespace quern::cuda {
namespace {

constexpr int kThreads = 1024;
static_assert(kMaxSortedExperts % kThreads == 0);

__global__ void __launch_bounds__(kThreads)
    sort_choices(const __grid_constant__ ConstTensor ids, int experts, SortedChoices sorted) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan;
  __shared__ int places[kMaxSortedExperts];
  const auto for_each_choice = [&](auto use) {
    constexpr int kAtOnce = 8;
    const auto choices = static_cast<int>(ids.shape[2] * ids.shape[3]);
    for (int first = threadIdx.x; first < choices; first += kAtOnce * kThreads) {
      int chosen[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        chosen[i] = first + i * kThreads < choices ? expert_of(ids, experts, first + i * kThreads) : 0;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * kThreads < choices) use(first + i * kThreads, atomicAdd(&places[max(0, chosen[i])], 1));
      }
    }
    __syncthreads();
  };
  for (int expert = threadIdx.x; expert < experts; expert += kThreads) places[expert] = 0;
  await_previous_kernel();
  for (int64_t slot = threadIdx.x; slot < sorted.slot_count(); slot += kThreads) sorted.members[slot] = -1;
  for (int block = threadIdx.x; block < sorted.blocks; block += kThreads) sorted.experts[block] = -1;
  __syncthreads();
  for_each_choice([](int, int) {});

  for (int first = 0, earlier_blocks = 0; first < experts; first += kThreads) {
    const int expert = first + threadIdx.x;
    const int blocks = expert < experts ? divide_up(places[expert], sorted.block_tokens) : 0;
    int start, all_blocks;
    Scan(scan).ExclusiveSum(blocks, start, all_blocks);
    start += earlier_blocks;
    earlier_blocks += all_blocks;
    places[expert] = start * sorted.block_tokens;
    for (int block = start; block < start + blocks; ++block) sorted.experts[block] = expert;
    __syncthreads();
  }
  for_each_choice([&](int choice, int slot) { sorted.members[slot] = choice, sorted.slots[choice] = slot; });
}

}  // namespace

void sort_by_expert(const Launch& launch, const ConstTensor& ids, int experts, const SortedChoices& sorted) {
  launch_overlapped<sort_choices>(launch, 1, kThreads, 0, ids, experts, sorted);
}

}  // namespace quern::cuda
