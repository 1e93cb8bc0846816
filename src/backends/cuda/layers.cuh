// The arithmetic around a product, shared by decode, prefill and the stand-alone operations.
#pragma once

#include "backends/cuda/primitives.cuh"

namespace quern::cuda {

__device__ inline float sum_of_squares(float4 v) { return v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w; }

__device__ inline float4 times(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }

template <class Count>
__device__ float inverse_deviation(float squares, Count count, const DeviceNorm& norm) {
  return rsqrtf(__fdividef(squares, static_cast<float>(count)) + norm.epsilon);
}

struct RowStatistics {
  float mean, inverse_deviation;
};

// sum_over_row(term, neutral) adds up term(v) over the row's values, four at a time, padded with `neutral` if need be.
template <class Count, class Sum>
__device__ RowStatistics row_statistics(const DeviceNorm& norm, Count columns, Sum sum_over_row) {
  float mean = 0;
  if (norm.kind == NormKind::kLayer)
    mean = sum_over_row([](float4 v) { return (v.x + v.y) + (v.z + v.w); }, 0.F) / static_cast<float>(columns);
  const auto squares = [&](float4 v) { return sum_of_squares({v.x - mean, v.y - mean, v.z - mean, v.w - mean}); };
  return {mean, inverse_deviation(sum_over_row(squares, mean), columns, norm)};
}

// The threads that share a row: how many, which one this is, and their sum.
struct WholeWarp {
  static constexpr int kThreads = kWarpSize;
  __device__ static int index() { return lane_index(); }
  __device__ static float sum(float value) { return lanes_sum(value); }
};

// load(column) gives four of the row's values.
template <class Team, class Load>
__device__ RowStatistics measure_row(const DeviceNorm& norm, int columns, Team team, Load load) {
  return row_statistics(norm, columns, [&](auto term, float /*neutral*/) {
    float total = 0;
#pragma unroll 4
    for (int column = 4 * team.index(); column < columns; column += 4 * Team::kThreads) total += term(load(column));
    return team.sum(total);
  });
}

__device__ inline float4 load_four(const float* values, int column, float otherwise) {
  if (values == nullptr) return {otherwise, otherwise, otherwise, otherwise};
  return __ldg(reinterpret_cast<const float4*>(values + column));
}

__device__ inline float4 normalized(float4 v, RowStatistics row, float4 gain, float4 bias) {
  const auto one = [&](float x, float g, float b) { return (x - row.mean) * row.inverse_deviation * g + b; };
  return {one(v.x, gain.x, bias.x), one(v.y, gain.y, bias.y), one(v.z, gain.z, bias.z), one(v.w, gain.w, bias.w)};
}

// A pair of rows' results, from their sums, the inputs' common factor and their entry in PackedMatrix::pairs.
__device__ inline float2 finish_pair(float2 sums, float input_factor, float4 pair) {
  return {sums.x * input_factor * pair.x + pair.z, sums.y * input_factor * pair.y + pair.w};
}

// Both are x times a sigmoid, which stays finite where tanh's usual formula doesn't.
__device__ inline float activate(Activation activation, float x) {
  constexpr float kLog2E = 1.4426950409F;
  const float slope = activation == Activation::kSilu ? 1 : 1.5957691216F + 0.0713548163F * x * x;
  return __fdividef(x, 1 + fast_exp2(-kLog2E * slope * x));
}

// RoPE's cosine and sine. In float, the angle would lose a digit for each digit of the position.
__device__ inline float2 rotation_at(double position, double frequency) {
  const double half_turns = position * frequency * M_1_PI;
  float2 rotation;
  sincospif(static_cast<float>(half_turns - 2 * rint(half_turns / 2)), &rotation.y, &rotation.x);
  return rotation;
}

// Which products are fused isn't left to the compiler, since all kernels must agree.
__device__ inline float2 rotated(float2 pair, float2 rotation) {
  return {fmaf(pair.x, rotation.x, -pair.y * rotation.y), fmaf(pair.x, rotation.y, pair.y * rotation.x)};
}

}  // namespace quern::cuda
