// A counting sort in one block. The order among an expert's tokens varies, but no token's result depends on it.
#include <cub/block/block_scan.cuh>

#include "backends/cuda/overlap.cuh"
#include "backends/cuda/products/caller.cuh"

namespace quern::cuda {
namespace {

constexpr int kThreads = 1024;

__global__ void __launch_bounds__(kThreads) sort_tokens(const __grid_constant__ CallerProduct product) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan;
  __shared__ int places[kMaxExperts];
  const auto for_each = [](int64_t count, auto body) {
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += kThreads) body(i);
    __syncthreads();
  };
  const int64_t tokens = product.ids.shape[2] * product.ids.shape[3];
  for_each(product.matrices, [&](int expert) { places[expert] = 0; });
  await_previous_kernel();
  for_each(product.slots(), [&](int slot) { product.block_members[slot] = -1; });
  for_each(product.blocks, [&](int block) { product.block_matrices.table[block] = -1; });
  for_each(tokens, [&](int token) { atomicAdd(&places[max(0, expert_of(product, token))], 1); });

  for (int first = 0, earlier_blocks = 0; first < product.matrices; first += kThreads) {
    const int expert = first + threadIdx.x;
    const int blocks = expert < product.matrices ? divide_up(places[expert], product.block_tokens) : 0;
    int start, all_blocks;
    Scan(scan).ExclusiveSum(blocks, start, all_blocks);
    start += earlier_blocks;
    earlier_blocks += all_blocks;
    places[expert] = start * product.block_tokens;
    for (int block = start; block < start + blocks; ++block) product.block_matrices.table[block] = expert;
    __syncthreads();
  }
  for_each(tokens,
           [&](int token) { product.block_members[atomicAdd(&places[max(0, expert_of(product, token))], 1)] = token; });
}

}  // namespace

void sort_by_expert(const Launch& launch, const CallerProduct& product) {
  launch_overlapped<sort_tokens>(launch, 1, kThreads, 0, product);
}

}  // namespace quern::cuda
