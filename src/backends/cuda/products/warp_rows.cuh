// How the wgmma products deal a matrix's rows of tiles to their warps.
#pragma once

#include "backends/cuda/warpgroup.cuh"

namespace quern::cuda {

// A thread block has a warpgroup that copies, and up to this many that multiply.
constexpr int kMaxGroups = 4;

// A warpgroup multiplies tiles of one format, so each part starts a new one.
QUERN_PORTABLE int warps_for(const MatrixPart& part) {
  return round_up(part.end_row_tile - part.first_row_tile, kGroupWarps);
}

inline int row_blocks_of(const PackedMatrix& matrix, int groups) {
  int warps = 0;
  for (const MatrixPart& part : matrix.parts) warps += warps_for(part);
  return divide_up(warps, groups * kGroupWarps);
}

// The first warp of the copying group takes the inputs. A warp starts its lanes' copies one after another, so the
// others share the weights.
constexpr int kWeightCopiers = kGroupWarps - 1;

// The multiplying warps that one of those serves, a lane each.
struct ServedWarps {
  int count, own;

  __device__ ServedWarps(int copier, int warps)
      : count(divide_up(warps - copier, kWeightCopiers)), own(min(lane_index(), count - 1) * kWeightCopiers + copier) {}
};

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
