// The start of a token's way through a model.
#pragma once

#include "backends/cuda/embedding.h"
#include "backends/cuda/layers.cuh"
#include "backends/cuda/tiles/reader.cuh"

namespace quern::cuda {

// Adds one tile's part of a row. The warp decodes all of the tile, and quad q keeps weights 8 q on of the row's lanes.
__device__ __forceinline__ void add_table_row(const PackedMatrix& table, int row, int column_tile, float (&sums)[8]) {
  const Tile tile{table.tile(row / kTileRows, column_tile), table.codebooks.data + table.parts[0].codebook_at};
  const float factor = (&table.pairs[row / 2].x)[row % 2];
  uint32_t pairs[kLaneWeights / 2];
  visit_tile_format(table.parts[0].format, [&]<class Block>(std::type_identity<Block>) QUERN_INLINE {
    unrolled<kTileQuarters>([&](auto quarter) QUERN_INLINE {
      QuarterFragments fragments;
      read_quarter<Block, quarter>(tile, fragments);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        pairs[8 * quarter + i] = row % 2 == 0 ? fragments[i / 2][i % 2 * 2] : fragments[i / 2][i % 2 * 2 + 1];
    });
  });
#pragma unroll
  for (int i = 0; i < kLaneWeights / 2; ++i) {
    const half2 pair = as_half2(__shfl_sync(kAllLanes, pairs[i], row % kTileRows / 2 * 4 + place_in_quad()));
    if (i / 4 != quad_index()) continue;
    sums[i % 4 * 2] = fmaf(__low2float(pair), factor, sums[i % 4 * 2]);
    sums[i % 4 * 2 + 1] = fmaf(__high2float(pair), factor, sums[i % 4 * 2 + 1]);
  }
}

// A warp fills one piece of a token's state: a column tile of its residual stream, or after those its rotations.
__device__ __forceinline__ void embed_piece(const Embeddings& embeddings, const Batch& batch, TokenSlot slot, int token,
                                            int piece) {
  if (piece == embeddings.tokens.column_tiles) {
    for (int i = lane_index(); i < batch.rotation_stride; i += kWarpSize) {
      batch.rotations[token * batch.rotation_stride + i] = rotation_at(slot.position, embeddings.frequencies[i]);
    }
    return;
  }
  // After a failed draw, any token will do.
  const Token id = slot.token == TokenSlot::kJustDrawn ? max(0, batch.drawn[token]) : slot.token;
  float sums[8] = {};
#pragma unroll 1
  for (int table = 0; table < (embeddings.positions.row_tiles > 0 ? 2 : 1); ++table)
    add_table_row(table == 0 ? embeddings.tokens : embeddings.positions, table == 0 ? id : slot.position, piece, sums);
  auto* run = reinterpret_cast<float4*>(batch.residual + static_cast<size_t>(token) * batch.residual_stride +
                                        piece * kTileColumns + lane_column(8 * quad_index()));
  run[0] = {sums[0], sums[1], sums[2], sums[3]};
  run[1] = {sums[4], sums[5], sums[6], sums[7]};
}

}  // namespace quern::cuda
