// The persistent kernel that takes one token of each of a few sequences through all stages.
#pragma once

#include <array>

#include "backends/cuda/runtime.h"
#include "backends/cuda/stage.h"

namespace quern::cuda {

constexpr int kMaxDecodeTokens = 8;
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
  uint64_t* timeline;  // [stage][block][moment] in nanoseconds, or null
  int ring_bytes;
  int token_bits;   // the batch has at most 2^token_bits tokens
  int sweep_bits;   // a block sums 2^sweep_bits row tiles at a time
  int fetch_tiles;  // and holds this many column tiles of the input
  int knob[4];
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
  const Queue& queue_;
  DecodeArguments arguments_{};
  float* relays_ = nullptr;  // [token][kRelayBuffers][width]
  int relays_stride_ = 0;
  std::array<int, kMaxDecodeTokens + 1> scratch_bytes_{};  // by the number of tokens
};

}  // namespace quern::cuda
