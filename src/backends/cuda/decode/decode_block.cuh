// What the threads of one block of the decode kernel share.
#pragma once

#include "backends/cuda/decode/decode.h"
#include "backends/cuda/relay.cuh"

namespace quern::cuda {

// The workers form two teams, which take turns at the chunks of weights. A chunk has a tile for each warp of a team.
constexpr int kTeamWarps = kChunkTiles;
constexpr int kWorkerWarps = 2 * kTeamWarps;
constexpr int kWorkerThreads = kWorkerWarps * kWarpSize;

struct PooledInputs;

// A stage, with all that the host can work out for it: each instruction here is on the token's critical path.
struct alignas(16) DecodeStage : Stage {
  int index;
  Relay input, output;
  PooledInputs* pool;    // [column tile]
  uint64_t* pool_flags;  // [column tile][kMaxDecodeTokens]
  // For the gate and up rows of experts: the router's results, how many blocks need the route, and the sizes of an
  // expert's parts and of a tile of its down matrix.
  Relay scores;
  int routing_blocks;
  int down_tile_bytes;
  int64_t expert_bytes[kRoutedParts];
  int most_tiles;                   // a product's row tiles in one block
  int group, bundles, most_splits;  // attention's (decode_attention.cuh)
};

struct Worker {
  const DecodeArguments& arguments;
  const DecodeStage& stage;
  int warp;
  std::byte* scratch;

  __device__ static void sync() { sync_threads(kWorkerThreads); }

  __device__ void note(Moment moment) const {
    if (arguments.timeline == nullptr || thread_index() != 0) return;
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    arguments.timeline[(stage.index * gridDim.x + blockIdx.x) * kMoments + static_cast<int>(moment)] = now;
  }
};

}  // namespace quern::cuda
