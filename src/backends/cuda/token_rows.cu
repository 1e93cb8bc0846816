// The kernels that work on each token alone: embedding and norms.
#include "backends/cuda/layers.cuh"
#include "backends/cuda/prefill.h"
#include "backends/cuda/tile.cuh"

namespace quern::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;

// Adds one tile's part of a row to `sums`. The warp decodes all of the tile, and the quad that has the row keeps it.
__device__ void add_row(const PackedMatrix& table, int row, int column_tile, float (&sums)[64]) {
  const int row_tile = row / kTileRows;
  const std::byte* tile = table.tile(row_tile, column_tile);
  const float factor = (&table.pairs[row / 2].x)[row % 2];
  visit_tile_format(table.parts[0].format, [&]<class Block>(std::type_identity<Block>) {
    unrolled<kTileQuarters>([&](auto quarter) {
      QuarterFragments fragments;
      read_quarter<Block, quarter>(tile, fragments);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint32_t* both_rows = fragments[i / 2] + i % 2 * 2;
        const uint32_t bits = __shfl_sync(kAllLanes, row % 2 == 0 ? both_rows[0] : both_rows[1],
                                          row % kTileRows / 2 * 4 + place_in_quad());
        sums[quarter * 16 + 2 * i] += __low2float(as_half2(bits)) * factor;
        sums[quarter * 16 + 2 * i + 1] += __high2float(as_half2(bits)) * factor;
      }
    });
  });
}

// For each token there is a warp for each column tile, and one for the rotations.
__global__ void __launch_bounds__(kWarpSize)
    embed_tokens(const __grid_constant__ Embeddings embeddings, const Batch batch) {
  const int token = blockIdx.x, column_tile = blockIdx.y;
  const TokenSlot slot = batch.slots[token];
  if (column_tile == embeddings.tokens.column_tiles) {
    for (int i = lane_index(); i < batch.rotation_stride; i += kWarpSize) {
      // In float, the angle would lose a digit for each digit of the position.
      const double half_turns = slot.position * embeddings.frequencies[i] * M_1_PI;
      float2& rotation = batch.rotations[token * batch.rotation_stride + i];
      sincospif(static_cast<float>(half_turns - 2 * rint(half_turns / 2)), &rotation.y, &rotation.x);
    }
    return;
  }
  float sums[64] = {};
#pragma unroll 1
  for (int table = 0; table < (embeddings.positions.row_tiles > 0 ? 2 : 1); ++table) {
    add_row(table == 0 ? embeddings.tokens : embeddings.positions, table == 0 ? slot.token : slot.position, column_tile,
            sums);
  }
  float* row = batch.residual + static_cast<size_t>(token) * batch.residual_stride + column_tile * kTileColumns;
#pragma unroll
  for (int i = 0; i < 64; i += 4) {
    if (i / 8 == quad_index())
      *reinterpret_cast<float4*>(row + lane_column(i)) = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
  }
}

// A block takes two tokens, whose runs together fill a sector of the operands. Even threads have the first.
constexpr int kBlockTokens = 2;

struct TokenTeam {
  static constexpr int kThreads = cuda::kThreads / kBlockTokens;
  float (&totals)[kBlockTokens][kWarps];

  __device__ static int token() { return threadIdx.x % kBlockTokens; }
  __device__ static int index() { return threadIdx.x / kBlockTokens; }
  __device__ float sum(float value) const {
#pragma unroll
    for (int distance = kBlockTokens; distance < kWarpSize; distance *= 2)
      value += __shfl_xor_sync(kAllLanes, value, distance);
    __syncthreads();
    if (lane_index() < kBlockTokens) totals[token()][threadIdx.x / kWarpSize] = value;
    __syncthreads();
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) total += totals[token()][warp];
    return total;
  }
};

__global__ void __launch_bounds__(kThreads) normalize_tokens(const __grid_constant__ Product product, const Batch batch,
                                                             const int* rows, int tokens, Operands output) {
  __shared__ float totals[kBlockTokens][kWarps];
  const int token = blockIdx.x * kBlockTokens + TokenTeam::token();
  const int source = rows != nullptr ? rows[min(token, tokens - 1)] : min(token, tokens - 1);
  const float* values = batch.residual + static_cast<size_t>(source) * batch.residual_stride;
  const auto load_row = [&](int column) { return __ldg(reinterpret_cast<const float4*>(values + column)); };
  const RowStatistics row = measure_row(product.norm, product.columns, TokenTeam{totals}, load_row);
#pragma unroll 2
  for (int run = 2 * TokenTeam::index(); run < output.column_tiles * kTileColumns / 8; run += 2 * TokenTeam::kThreads) {
    uint32_t pairs[2][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int column = column_in_run(run, 2 * i);
      const float4 v = normalized(load_row(column), row, load_four(product.norm.gain, column, 1),
                                  load_four(product.norm.bias, column, 0));
      pairs[0][i] = round_pair(v.x * product.input_scale, v.y * product.input_scale);
      pairs[1][i] = round_pair(v.z * product.input_scale, v.w * product.input_scale);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) *output.run(token, run + i) = {pairs[i][0], pairs[i][1], pairs[i][2], pairs[i][3]};
  }
}

}  // namespace

void embed(const Queue& queue, const Embeddings& embeddings, const Batch& batch) {
  embed_tokens<<<dim3(batch.tokens, embeddings.tokens.column_tiles + 1), kWarpSize, 0, queue.stream()>>>(embeddings,
                                                                                                         batch);
  check(cudaGetLastError(), "launching the embedding");
}

void normalize(const Queue& queue, const Product& product, const Batch& batch, const int* rows, int tokens,
               Operands output) {
  normalize_tokens<<<divide_up(tokens, kBlockTokens), kThreads, 0, queue.stream()>>>(product, batch, rows, tokens,
                                                                                     output);
  check(cudaGetLastError(), "launching a norm");
}

}  // namespace quern::cuda
