#include "backends/cuda/embedding.h"

#include "backends/cuda/layers.cuh"
#include "backends/cuda/tiles/reader.cuh"

namespace quern::cuda {
namespace {

// Adds one tile's part of a row to `sums`. The warp decodes all of the tile, and the quad that has the row keeps it.
__device__ void add_row(const PackedMatrix& table, int row, int column_tile, float (&sums)[64]) {
  const int row_tile = row / kTileRows;
  const Tile tile{table.tile(row_tile, column_tile), table.codebooks.data + table.parts[0].codebook_at};
  const float factor = (&table.pairs[row / 2].x)[row % 2];
  QuarterFragments fragments[kTileQuarters];
  visit_tile_format(table.parts[0].format, [&]<class Block>(std::type_identity<Block>) QUERN_INLINE {
    unrolled<kTileQuarters>([&](auto quarter) QUERN_INLINE { read_quarter<Block, quarter>(tile, fragments[quarter]); });
  });
#pragma unroll
  for (int i = 0; i < kLaneWeights / 2; ++i) {
    const uint32_t first = fragments[i / 8][i / 2 % 4][i % 2 * 2], second = fragments[i / 8][i / 2 % 4][i % 2 * 2 + 1];
    const uint32_t bits =
        __shfl_sync(kAllLanes, row % 2 == 0 ? first : second, row % kTileRows / 2 * 4 + place_in_quad());
    sums[2 * i] += __low2float(as_half2(bits)) * factor;
    sums[2 * i + 1] += __high2float(as_half2(bits)) * factor;
  }
}

// For each token there is a warp for each column tile, and one for the rotations.
__global__ void __launch_bounds__(kWarpSize)
    embed_tokens(const __grid_constant__ Embeddings embeddings, const Batch batch) {
  const int token = blockIdx.x, column_tile = blockIdx.y;
  const TokenSlot slot = batch.slots[token];
  if (column_tile == embeddings.tokens.column_tiles) {
    for (int i = lane_index(); i < batch.rotation_stride; i += kWarpSize) {
      batch.rotations[token * batch.rotation_stride + i] = rotation_at(slot.position, embeddings.frequencies[i]);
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

}  // namespace

void embed(const Launch& launch, const Embeddings& embeddings, const Batch& batch) {
  embed_tokens<<<dim3(batch.tokens, embeddings.tokens.column_tiles + 1), kWarpSize, 0, launch.stream()>>>(embeddings,
                                                                                                          batch);
  check(cudaGetLastError(), "launching the embedding");
}

}  // namespace quern::cuda
