// The persistent kernel that takes one token of each of a few sequences from its embedding to the draw of the next.
#pragma once

#include <array>

#include "backends/cuda/decode/weight_schedule.h"
#include "backends/cuda/device_model.h"
#include "backends/cuda/sampling/sampler.h"

namespace quern::cuda {

// One side of an mma. A model with experts takes only one.
constexpr int kMaxDecodeTokens = 8;
constexpr int kRelayBuffers = 3;
constexpr int kMaxStages = 255 * kRelayBuffers;  // as many as there are tags (relay.cuh)

// What a block notes in the timeline for each stage.
enum class Moment { kInputArrived, kSummed, kFinished };
constexpr int kMoments = 3;

struct DecodeStage;
struct Relay;

// What depends on the number of tokens.
struct DecodeShape {
  bool pools_inputs;  // which the blocks then share the staging of (decode_inputs.cuh)
  int token_bits;     // the batch has at most 2^token_bits tokens
  int fetch_tiles;    // of the input, that are staged at a time; whole bands
  int sweep_bits;     // a sweep has 2^sweep_bits of a block's row tiles
  int ring_bytes;
  const ChunkCopy* copies;  // a WeightSchedule
  int copies_stride;
};

struct DecodeArguments : DecodeShape {
  const DecodeStage* stages;
  int stage_count;
  Batch batch;
  TokenSlot slots[kMaxDecodeTokens];  // the batch's, in quicker memory
  float* splits;                      // [token][splits_stride]: attention over parts of the context
  int splits_stride;
  uint64_t* timeline;  // [stage][block][moment] in nanoseconds, or null
  Codebooks codebooks;
  uint64_t* arrivals;          // of blocks at barriers, ever
  std::span<uint4> tagged[3];  // what the launch wipes at its end
  Embeddings embeddings;
  DrawArguments sampler;
  DrawTask draws[kMaxDecodeTokens];
  int draw_count;
};

class DecodeKernel {
 public:
  // Launches will use the buffers of `batch`, and write the sampler's logits.
  DecodeKernel(const Queue& queue, Arena& arena, const DeviceModel& model, const Batch& batch,
               const DrawArguments& sampler);

  // It doesn't if too little shared memory would be left for the weights.
  [[nodiscard]] bool takes(int tokens) const {
    return tokens <= kMaxDecodeTokens && shapes_[tokens - 1].ring_bytes > 0;
  }
  void launch(const Batch& batch, std::span<const TokenSlot> slots, const DrawArguments& sampler,
              std::span<const DrawTask> draws);

  // Makes launches note their progress in [stage][block][moment].
  void record_timeline(uint64_t* timeline) { arguments_.timeline = timeline; }

 private:
  std::vector<DecodeStage> link_stages(std::vector<Stage> stages, Relay input, Relay logits);
  [[nodiscard]] DecodeShape shape_for(int tokens, const std::vector<DecodeStage>& stages) const;

  const Queue& queue_;
  Arena& arena_;
  CacheType cache_type_;
  bool has_dense_variants_;  // for this model
  DecodeArguments arguments_{};
  float* relays_ = nullptr;  // [token][kRelayBuffers][width]
  int relays_stride_ = 0;
  std::span<uint64_t> pool_flags_;
  std::vector<Product> products_;
  std::array<DecodeShape, kMaxDecodeTokens> shapes_{};  // whose schedules are made when they are first needed
};

}  // namespace quern::cuda
