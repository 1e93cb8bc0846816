// What the kernels before and after a wide product do with its buffers.
#pragma once

#include "backends/cuda/products/inputs.cuh"
#include "backends/cuda/products/wide_product.h"

namespace quern::cuda {

// A slot is block * block_tokens + a token of the block.
__device__ inline void store_inputs(const WideProduct& product, int slot, int tile, const ScaledInputs& scaled) {
  const int block = slot / product.block_tokens, member = slot % product.block_tokens,
            token = member % WideInputs::kTokens;
  WideInputs& inputs = product.inputs[(static_cast<size_t>(block) * product.matrix.column_tiles + tile) *
                                          (product.block_tokens / WideInputs::kTokens) +
                                      member / WideInputs::kTokens];
  const int place = lane_index() / 8;
  if (lane_index() == 0) inputs.unscale[token] = scaled.unscale;
#pragma unroll
  for (int slab = 0; slab < 2; ++slab) {
    const int run = slab * 16 + lane_index() % 8 * 2;
    reinterpret_cast<uint32_t*>(&inputs.runs[run][token])[place] = scaled.pairs[slab].x;
    reinterpret_cast<uint32_t*>(&inputs.runs[run + 1][token])[place] = scaled.pairs[slab].y;
    if (place_in_quad() == 0)
      reinterpret_cast<half*>(&inputs.runs[WideInputs::kRuns + slab][token])[2 * place + quad_index() % 2] =
          scaled.means[slab];
  }
}

// The sums of an even pair of rows and the next, over all splits.
struct TwoPairs {
  float2 first, second;
};

// There are at most kSplits.
template <int kSplits = kMaxSplits>
__device__ TwoPairs total_of(const WideProduct& product, int slot, int pair) {
  const float2* sums = product.sums + static_cast<size_t>(slot) * product.splits * product.pairs() + pair;
  float4 parts[kSplits];
#pragma unroll
  for (int split = 0; split < kSplits; ++split) {
    parts[split] = split < product.splits ? *reinterpret_cast<const float4*>(sums + split * product.pairs()) : float4{};
  }
  TwoPairs total{};
#pragma unroll
  for (int split = 0; split < kSplits; ++split) {
    total = {plus(total.first, {parts[split].x, parts[split].y}), plus(total.second, {parts[split].z, parts[split].w})};
  }
  return total;
}

}  // namespace quern::cuda
