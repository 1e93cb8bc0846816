// A product's inputs on their way to f16.
#pragma once

#include "backends/cuda/layers.cuh"

namespace quern::cuda {

// The power of two that brings a magnitude just under 2^15, and its inverse.
struct HalfRange {
  float scale, unscale;

  __device__ explicit HalfRange(uint32_t largest_bits) {
    const uint32_t exponent = max(largest_bits >> 23, 32U);
    scale = __uint_as_float((127 + 127 + 14 - exponent) << 23);
    unscale = __uint_as_float((exponent - 14) << 23);
  }
};

__device__ inline float largest_of(float4 v) {
  return fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w)));
}

// One token's column tile, of which a lane holds columns 4 * lane to 4 * lane + 3 of each slab.
using TileInputs = float4[2];

__device__ inline int input_column(int tile, int slab) {
  return tile * kTileColumns + slab * kSlabColumns + 4 * lane_index();
}

// The same as f16, times the power of two that fits the tile there.
struct ScaledInputs {
  uint2 pairs[2];
  half means[2];  // of the quad's 16 columns
  float unscale;

  __device__ explicit ScaledInputs(const TileInputs& values) {
    const HalfRange range(
        __reduce_max_sync(kAllLanes, __float_as_uint(fmaxf(largest_of(values[0]), largest_of(values[1])))));
    const float scale = range.scale;
    unscale = range.unscale;
#pragma unroll
    for (int slab = 0; slab < 2; ++slab) {
      const float4 v = values[slab];
      pairs[slab] = {round_pair(v.x * scale, v.y * scale), round_pair(v.z * scale, v.w * scale)};
      // No kernel may fuse these additions with what came before them.
      means[slab] = lanes_sum<4>(__fadd_rn(v.x, v.y) + __fadd_rn(v.z, v.w)) * (scale / 16);
    }
  }
};

// Applies an RMS norm's gain, and gives the tile's sum of squares. Its factor is applied to the product's sums instead.
__device__ inline float apply_gain(TileInputs& values, float4 first_gain, float4 second_gain) {
  const float squares = lanes_sum(sum_of_squares(values[0]) + sum_of_squares(values[1]));
  values[0] = times(values[0], first_gain), values[1] = times(values[1], second_gain);
  return squares;
}

// That factor, from the squares of each column tile. Runs of eight lanes share the work.
__device__ inline float deferred_norm_factor(const Product& product, const float* squares) {
  if (!product.has_norm(NormKind::kRms)) return 1;
  float total = 0;
#pragma unroll 1
  for (int first = 0; first < product.matrix.column_tiles; first += kWarpSize) {
#pragma unroll
    for (int i = 0; i < kWarpSize; i += 8) {
      const int tile = first + i + lane_index() % 8;
      total += tile < product.matrix.column_tiles ? squares[tile] : 0;
    }
  }
  return inverse_deviation(lanes_sum<8>(total), product.columns, product.norm);
}

// Four inputs, normalized or gated. load(column) gives four of the previous stage's results.
template <class Load>
__device__ float4 finished_inputs(const Product& product, RowStatistics row, int column, Load load) {
  if (column >= product.columns) return {};
  const float4 v = load(column);
  if (!product.gates_input)
    return normalized(v, row, load_four(product.norm.gain, column, 1), load_four(product.norm.bias, column, 0));
  const auto activated = [&](float x) { return activate(product.activation, x); };
  return times({activated(v.x), activated(v.y), activated(v.z), activated(v.w)}, load(product.columns + column));
}

}  // namespace quern::cuda
