// How the wgmma products deal a matrix's rows of tiles to their warps.
#pragma once

#include <climits>

#include "backends/cuda/warpgroup.cuh"

namespace quern::cuda {

// A thread block has a warpgroup that copies, and up to this many that multiply.
constexpr int kMaxGroups = 4;
constexpr int kMaxProductThreads = (kMaxGroups + 1) * kGroupThreads;

// A warpgroup multiplies tiles of one format, so each part starts a new one.
QUERN_PORTABLE int warps_for(const MatrixPart& part) {
  return round_up(part.end_row_tile - part.first_row_tile, kGroupWarps);
}

inline int row_blocks_of(const PackedMatrix& matrix, int groups) {
  int warps = 0;
  for (const MatrixPart& part : matrix.parts) warps += warps_for(part);
  return divide_up(warps, groups * kGroupWarps);
}

inline int largest_tile_bytes(const PackedMatrix& matrix) {
  int bytes = 0;
  for (const MatrixPart& part : matrix.parts) bytes = std::max(bytes, part.tile_bytes);
  return bytes;
}

// The first warp of the copying group takes the inputs. A warp starts its lanes' copies one after another, so the
// others share the weights. This is the multiplying warp that a thread copies them for, if there is one of that number.
__device__ inline int served_warp(int warp) {
  return warp == 0 ? INT_MAX : lane_index() * (kGroupWarps - 1) + warp - 1;
}

struct WarpRow {
  int row_tile;
  bool is_spare;  // then it only keeps its warpgroup company
};

__device__ inline WarpRow row_of_warp(const PackedMatrix& matrix, int warp) {
  const MatrixPart* part = matrix.parts;
  for (; warp >= warps_for(*part) && part->end_row_tile < matrix.row_tiles; ++part) warp -= warps_for(*part);
  const int row_tile = part->first_row_tile + warp;
  return {min(row_tile, part->end_row_tile - 1), row_tile >= part->end_row_tile};
}

}  // namespace quern::cuda
