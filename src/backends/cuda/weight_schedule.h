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

struct alignas(16) ChunkCopy {
  static constexpr int kUnit = 16;

  const std::byte* from;  // null after a block's last chunk
  uint16_t offset, size;  // in the ring, in units
  // Before it starts, all earlier chunks but this many must have been multiplied, and have arrived.
  uint16_t undrained, unfilled;
};

// How the workers go through a matrix. Block b has row tiles b, b + blocks and so on. It takes them in sweeps. A
// sweep fetches some columns of the input at a time, and takes those in bands, each down all of its rows.
struct Traversal {
  int blocks;
  int sweep_bits;  // a sweep has 2^sweep_bits row tiles
  int fetch_tiles;
};

struct WeightSchedule {
  std::vector<ChunkCopy> copies;  // [block][stride]
  int stride;                     // leaves two warps' worth of nulls to read ahead into
};

WeightSchedule schedule_weights(const std::vector<PackedMatrix>& matrices, Traversal traversal, int ring_bytes);

}  // namespace quern::cuda
