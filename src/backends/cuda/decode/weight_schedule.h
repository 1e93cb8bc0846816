// The order in which each block of the decode kernel streams its weights through its ring of shared memory. The host
// works it out once, since a GPU thread can't do so as fast as memory delivers.
#pragma once

#include <vector>

#include "backends/cuda/stage.h"

namespace quern::cuda {

// A chunk is a run of up to this many tiles along a row of tiles.
constexpr int kChunkTiles = 8;
constexpr int kBandTiles = 2 * kChunkTiles;
constexpr int kMostChunksInRing = 16;

// The gate and the up part of experts, which may be one, and the down matrix.
constexpr int kRoutedParts = 3;

// A token's experts as one product. Their gate and up rows take turns a tile at a time, as do their down columns, so
// that each has a split of the sums to itself. Any other product stays as it is.
Product spread_over_experts(Product product);

struct alignas(16) ChunkCopy {
  static constexpr int kUnit = 16;
  static constexpr uint8_t kAwaitsRoute = 0x80;

  const std::byte* from;  // null after a block's last chunk
  uint16_t offset, size;  // in the ring, and of each piece, in units
  // Before it starts, all earlier chunks but this many must have been multiplied, and have arrived.
  uint8_t undrained, unfilled;
  // Experts' weights come in pieces, of which piece i is Route::offsets[route + i] further on. Others have none.
  uint8_t pieces, route;
};

struct WeightSchedule {
  std::vector<ChunkCopy> copies;  // [block][stride]
  int stride;                     // leaves two warps' worth of nulls to read ahead into
};

// Block b has row tiles b, b + blocks and so on. It takes them in sweeps of `sweep_tiles`, and a sweep takes the
// columns in bands, each down all of its rows.
WeightSchedule schedule_weights(const std::vector<Product>& products, int blocks, int ring_bytes, int sweep_tiles);

}  // namespace quern::cuda
