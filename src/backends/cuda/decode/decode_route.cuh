// A lone token's experts in the decode kernel, which takes them side by side as one matrix (spread_over_experts()).
#pragma once

#include "backends/cuda/copies.cuh"
#include "backends/cuda/decode/decode_block.cuh"
#include "backends/cuda/experts/choose.cuh"

namespace quern::cuda {

struct Route {
  Barrier chosen;  // which the warp that copies weights awaits
  Choice choices[kMaxUsedExperts];
  // From a tile of the first expert to the one that is meant. See ChunkCopy::route.
  int64_t offsets[kRoutedParts * kMaxUsedExperts];

  __device__ void initialize() const { chosen.init(kWarpSize); }

  // For one warp, at the start of the stage that follows the router's.
  __device__ __forceinline__ void choose(const DecodeStage& stage) {
    const Routing routing = stage.product.routing;
    LaneScores scores;
    stage.scores.await([&](auto fresh) QUERN_INLINE {
      load_scores(routing, scores, [&](int expert) { return fresh(Relay::peek_four(stage.scores.at(0, expert))); });
    });
    const Choice choice = choose_experts(routing, scores);
    const int part = lane_index() / kMaxUsedExperts, place = lane_index() % kMaxUsedExperts;
    const int expert = __shfl_sync(kAllLanes, choice.expert, place % routing.places());
    if (part == 0) choices[place] = choice;
    if (part < kRoutedParts)
      offsets[lane_index()] = expert * stage.expert_bytes[part] + place / routing.places() * stage.down_tile_bytes;
    chosen.arrive();
  }
};

}  // namespace quern::cuda
