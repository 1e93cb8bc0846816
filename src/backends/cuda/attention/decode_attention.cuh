// An attention stage of the decode kernel.
#pragma once

#include "backends/cuda/attention/stage_attention.cuh"
#include "backends/cuda/decode/decode_block.cuh"

namespace quern::cuda {

inline void share_out_attention(DecodeStage& stage, int blocks) {
  stage.group = stage.attention.heads / stage.attention.kv_heads;
  stage.bundles = bundles_of(stage.attention);
  stage.most_splits = most_splits_of(stage.attention, blocks);
}

// The ring gets the rest.
inline int attention_scratch_bytes(const DecodeStage& stage) {
  int bytes = 0;
  visit_stage_layout(stage.attention,
                     [&]<class Layout>(Layout) { bytes = SplitScratch<Layout::kHeadSize>::bytes(stage.group); });
  return bytes;
}

template <class Layout>
class DecodeAttention {
 public:
  __device__ explicit DecodeAttention(const Worker& worker) : worker_(worker), arguments_(worker.arguments) {}

  // Every split is done before any merge, so that no block waits for work that it has yet to do itself.
  __device__ __forceinline__ void run() const {
    const int bundles = uniform(worker_.stage.bundles);
    int unit = gridDim.x - 1 - blockIdx.x;  // the last blocks have the fewest row tiles
#pragma unroll 1
    for (int token = 0; token < batch().tokens; ++token) {
      const Splitting splitting = splitting_at(token);
      for (; unit < bundles * splitting.count; unit += gridDim.x) {
        Token(*this, token)
            .attend(arguments_.slots[token], unit % bundles, SplitRun(splitting, unit / bundles, 1),
                    *reinterpret_cast<SplitScratch<Layout::kHeadSize>*>(worker_.scratch), worker_.warp);
        sync();
      }
      unit -= bundles * splitting.count;
    }
    const int heads = uniform(attention().heads);
    for (int i = blockIdx.x + worker_.warp * gridDim.x; i < batch().tokens * heads; i += kWorkerWarps * gridDim.x) {
      const int token = i / heads, count = splitting_at(token).count;
      if (count > 1) Token(*this, token).merge(i % heads, count);
    }
  }

  // As the host of StageAttention.
  static constexpr int kTeams = kWorkerWarps / kSplitMembers;
  static constexpr bool kTakesOneSplit = true;
  using Link = Polled;
  __device__ const Attention& attention() const { return worker_.stage.attention; }
  __device__ int group() const { return worker_.stage.group; }
  __device__ int most_splits() const { return worker_.stage.most_splits; }
  __device__ const Batch& batch() const { return arguments_.batch; }
  __device__ Relay input() const { return worker_.stage.input; }
  __device__ Relay output() const { return worker_.stage.output; }
  __device__ Relay splits() const { return {arguments_.splits, arguments_.splits_stride, worker_.stage.output.tag}; }
  __device__ static void await_inputs() {}
  __device__ static void sync() { Worker::sync(); }
  __device__ void note_inputs() const { worker_.note(Moment::kInputArrived); }
  __device__ void note_sums() const { worker_.note(Moment::kSummed); }

 private:
  using Token = StageAttention<Layout, DecodeAttention>;

  __device__ Splitting splitting_at(int token) const {
    return splitting_of(arguments_.slots[token], uniform(most_splits()));
  }

  const Worker& worker_;
  const DecodeArguments& arguments_;
};

}  // namespace quern::cuda
