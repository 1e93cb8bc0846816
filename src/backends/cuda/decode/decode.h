// The persistent kernel that takes one token of each of a few sequences through all stages.
#pragma once

#include <array>
#include <bit>

#include "backends/cuda/decode/weight_schedule.h"
#include "backends/cuda/runtime.h"

namespace quern::cuda {

// Every block reads all inputs, so past this many the wide chain is quicker. A model with experts takes only one.
constexpr int kMaxDecodeTokens = 4;
constexpr int kRelayBuffers = 3;
constexpr int kMaxStages = 255 * kRelayBuffers;  // as many as there are tags (relay.cuh)

// What a block notes in the timeline for each stage.
enum class Moment { kInputArrived, kSummed, kFinished };
constexpr int kMoments = 3;

struct DecodeStage;

struct DecodeArguments {
  const DecodeStage* stages;
  int stage_count;
  Batch batch;
  TokenSlot slots[kMaxDecodeTokens];  // the batch's, in quicker memory
  float* splits;                      // [token][splits_stride]: attention over parts of the context
  int splits_stride;
  uint64_t* timeline;       // [stage][block][moment] in nanoseconds, or null
  const ChunkCopy* copies;  // a WeightSchedule
  int copies_stride;
  int ring_bytes;
  Codebooks codebooks;
  int token_bits;   // the batch has at most 2^token_bits tokens
  int fetch_tiles;  // of the input, that are staged at a time; whole bands
};

class DecodeKernel {
 public:
  // Launches will use the buffers of `batch`, and write rows of `logits`.
  DecodeKernel(const Queue& queue, Arena& arena, const std::vector<Stage>& stages, const Batch& batch, float* logits,
               int logits_stride);

  // The batch's residual stream and rotations are ready. Call clear() before the next launch.
  void launch(const Batch& batch, std::span<const TokenSlot> slots);
  // Wipes the last launch's tags. It's a separate step so that the host needn't wait for it.
  void clear();

  // Makes launches note their progress in [stage][block][moment].
  void record_timeline(uint64_t* timeline) { arguments_.timeline = timeline; }

 private:
  // What depends on the number of tokens. The schedule is made when it is first needed.
  struct Shape {
    int scratch_bytes;
    const ChunkCopy* copies;
    int copies_stride;
  };

  const Queue& queue_;
  Arena& arena_;
  void (*kernel_)(DecodeArguments) = nullptr;
  DecodeArguments arguments_{};
  float* relays_ = nullptr;  // [token][kRelayBuffers][width]
  int relays_stride_ = 0;
  std::vector<Product> products_;
  std::array<Shape, std::bit_width(unsigned{kMaxDecodeTokens})> shapes_{};  // by DecodeArguments::token_bits
};

}  // namespace quern::cuda
