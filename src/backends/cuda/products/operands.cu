// The kernels that turn rows into the operands of a prefill product.
#include "backends/cuda/overlap.cuh"
#include "backends/cuda/products/caller.cuh"
#include "backends/cuda/products/prefill_product.h"

namespace quern::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
// A block takes two tokens, whose runs together fill a sector of the operands. Even threads have the first.
constexpr int kBlockTokens = 2;

struct TokenTeam {
  static constexpr int kThreads = cuda::kThreads / kBlockTokens;
  float (&totals)[kBlockTokens][kWarps];

  __device__ static int token() { return blockIdx.x * kBlockTokens + threadIdx.x % kBlockTokens; }
  __device__ static int index() { return threadIdx.x / kBlockTokens; }

  template <class Fold>
  __device__ float reduce(float value, Fold fold) const {
#pragma unroll
    for (int distance = kBlockTokens; distance < kWarpSize; distance *= 2)
      value = fold(value, __shfl_xor_sync(kAllLanes, value, distance));
    float* own = totals[threadIdx.x % kBlockTokens];
    __syncthreads();
    if (lane_index() < kBlockTokens) own[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) total = fold(total, own[warp]);
    return total;
  }
  __device__ float sum(float value) const {
    return reduce(value, [](float a, float b) { return a + b; });
  }
};

// read(values, column) fills each values[i] from column(i) on.
template <class Read>
__device__ void write_operands(Operands output, float scale, Read read) {
#pragma unroll 2
  for (int run = 2 * TokenTeam::index(); run < output.column_tiles * kTileColumns / 8; run += 2 * TokenTeam::kThreads) {
    float4 values[4];
    read(values, [&](int i) { return column_in_run(run, 2 * i); });
    uint32_t pairs[2][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4 v = values[i];
      pairs[0][i] = round_pair(v.x * scale, v.y * scale);
      pairs[1][i] = round_pair(v.z * scale, v.w * scale);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i)
      *output.run(TokenTeam::token(), run + i) = {pairs[i][0], pairs[i][1], pairs[i][2], pairs[i][3]};
  }
}

template <bool kGates>
__global__ void __launch_bounds__(kThreads)
    prepare_rows(const __grid_constant__ Product product, InputRows input, int tokens, Operands output) {
  __shared__ float totals[kBlockTokens][kWarps];
  __builtin_assume(product.gates_input == kGates);
  await_previous_kernel();
  const int token = min(TokenTeam::token(), tokens - 1);
  const int source = input.rows != nullptr ? input.rows[token] : token;
  if (__syncthreads_and(source < 0) != 0) return;
  const float* values = input.values + static_cast<size_t>(max(0, source) / input.choices) * input.stride;
  const auto load = [&](int column) { return *reinterpret_cast<const float4*>(values + column); };
  const RowStatistics row =
      kGates ? RowStatistics{} : measure_row(product.norm, product.columns, TokenTeam{totals}, load);
  write_operands(output, product.input_scale, [&](auto& values, auto column) {
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = finished_inputs(product, row, column(i), load);
  });
}

// The caller's inputs have no known bound, so each token gets its own power of two.
__global__ void __launch_bounds__(kThreads, 4)
    prepare_callers(const __grid_constant__ CallerProduct product, Operands output, TokenOutput* outputs) {
  __shared__ float totals[kBlockTokens][kWarps];
  await_previous_kernel();
  const int slot = TokenTeam::token();
  const CallerToken token(product, slot / Operands::kBlockTokens, slot % Operands::kBlockTokens);
  float largest = 0;
  constexpr int kStep = 4 * TokenTeam::kThreads;
  for (int first = 4 * TokenTeam::index(); token.exists() && first < product.columns; first += 4 * kStep) {
    float4 values[4];
    token.read(values, [&](int i) { return first + i * kStep; });
#pragma unroll
    for (int i = 0; i < 4; ++i) largest = fmaxf(largest, largest_of(values[i]));
  }
  const HalfRange range(
      __float_as_uint(TokenTeam{totals}.reduce(largest, [](float a, float b) { return fmaxf(a, b); })));
  if (TokenTeam::index() == 0) outputs[slot] = {token.output(), range.unscale, token.exists()};
  if (token.exists())
    write_operands(output, range.scale, [&](auto& values, auto column) { token.read(values, column); });
}

}  // namespace

void prepare_operands(const Launch& launch, const Product& product, InputRows input, int tokens, Operands output) {
  const int blocks = divide_up(tokens, kBlockTokens);
  if (product.gates_input)
    return launch_overlapped<prepare_rows<true>>(launch, blocks, kThreads, 0, product, input, tokens, output);
  launch_overlapped<prepare_rows<false>>(launch, blocks, kThreads, 0, product, input, tokens, output);
}

void multiply_many(const Launch& launch, const CallerProduct& product) {
  const size_t runs = product.slots() * product.matrix.column_tiles * (kTileColumns / 8);
  const Scratch scratch(launch, runs * sizeof(uint4) + product.slots() * sizeof(TokenOutput));
  const Operands operands{scratch.data<uint4>(), product.matrix.column_tiles};
  auto* outputs = reinterpret_cast<TokenOutput*>(operands.data + runs);
  launch_overlapped<prepare_callers>(launch, product.slots() / kBlockTokens, kThreads, 0, product, operands, outputs);
  multiply(launch, product, operands, outputs);
}

}  // namespace quern::cuda
