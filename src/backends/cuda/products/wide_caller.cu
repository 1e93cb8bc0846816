// The kernels between the caller's tensors and a wide product.
#include "backends/cuda/overlap.cuh"
#include "backends/cuda/products/caller.cuh"
#include "backends/cuda/products/wide_product.cuh"

namespace quern::cuda {
namespace {

// A thread block has a warp for each token of a group, which together write whole sectors of its inputs.
constexpr int kThreads = WideInputs::kTokens * kWarpSize;
constexpr int kWarpPairs = 2 * kWarpSize;

struct Place {
  int slot, piece;

  __device__ explicit Place(int pieces)
      : slot(blockIdx.x / pieces * WideInputs::kTokens + warp_index()), piece(blockIdx.x % pieces) {}
};

__global__ void __launch_bounds__(kThreads)
    read_inputs(const __grid_constant__ CallerProduct product, const __grid_constant__ WideProduct wide) {
  await_previous_kernel();
  const auto [slot, tile] = Place(wide.matrix.column_tiles);
  const CallerToken token(product, slot / wide.block_tokens, slot % wide.block_tokens);
  if (!token.exists()) return;
  TileInputs values;
  token.read(values, [tile = tile](int slab) { return input_column(tile, slab); });
  store_inputs(wide, slot, tile, ScaledInputs(values));
}

__global__ void __launch_bounds__(kThreads)
    write_outputs(const __grid_constant__ CallerProduct product, const __grid_constant__ WideProduct wide) {
  await_previous_kernel();
  const auto [slot, piece] = Place(divide_up(wide.pairs(), kWarpPairs));
  const int block = slot / wide.block_tokens, pair = piece * kWarpPairs + 2 * lane_index();
  const CallerToken token(product, block, slot % wide.block_tokens);
  if (!token.exists() || pair >= wide.pairs()) return;
  const int matrix = matrix_of(product, block);
  const CallerRows first(product, matrix, pair), second(product, matrix, pair + 1);
  const TwoPairs sums = total_of(wide, slot, pair);
  first.store(token.output(), sums.first);
  second.store(token.output(), sums.second);
}

}  // namespace

void multiply_wide(const Launch& launch, const CallerProduct& product) {
  const int splits = quickest_splits(product.matrix, product.blocks, launch.multiprocessors());
  WideProduct wide{product.matrix, product.blocks, product.block_tokens, splits, splits, product.block_matrices};
  const Scratch scratch(launch, wide.input_count() * sizeof(WideInputs) + wide.sum_count() * sizeof(float2));
  wide.inputs = scratch.data<WideInputs>();
  wide.sums = reinterpret_cast<float2*>(wide.inputs + wide.input_count());
  const int64_t groups = product.slots() / WideInputs::kTokens;
  launch_overlapped<read_inputs>(launch, groups * wide.matrix.column_tiles, kThreads, 0, product, wide);
  multiply(launch, wide);
  launch_overlapped<write_outputs>(launch, groups * divide_up(wide.pairs(), kWarpPairs), kThreads, 0, product, wide);
}

}  // namespace quern::cuda
