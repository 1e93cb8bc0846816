// The decode kernel itself. Each branch counts, so it has variants without those that a launch doesn't need.
#pragma once

#include "backends/cuda/attention/decode_attention.cuh"
#include "backends/cuda/decode/decode_product.cuh"
#include "backends/cuda/embedding.cuh"
#include "backends/cuda/sampling/shared_draw.cuh"
#include "backends/cuda/shared_ring.cuh"

namespace quern::cuda {

// The copiers have a warpgroup to themselves, which can then give up its registers.
constexpr int kDecodeThreads = kWorkerThreads + 4 * kWarpSize;
constexpr int kStageSlots = 8;

// The ring's bytes follow, then the codebooks, and then the scratch space of whichever stage is running.
struct DecodeShared {
  SharedRing<kStageSlots> stage_ring;
  DecodeStage stages[kStageSlots];
  alignas(128) WeightRing weights;
};
static_assert(sizeof(WeightRing) % 128 == 0 && kDrawThreads == kWorkerThreads);

__device__ inline void copy_stages(const DecodeArguments& arguments, DecodeShared& shared) {
  for (int index = 0; index < arguments.stage_count; ++index) {
    start_copy({&shared.stages[index % kStageSlots], &arguments.stages[index], sizeof(DecodeStage)},
               shared.stage_ring.reserve(index));
  }
}

// A barrier for the workers of all blocks.
__device__ inline void meet(uint64_t& arrivals) {
  Worker::sync();
  if (thread_index() == 0) {
    const uint64_t earlier = count_in(arrivals), all = earlier - earlier % gridDim.x + gridDim.x;
    while (read_published(arrivals) < all) {
    }
  }
  Worker::sync();
}

__device__ __forceinline__ void embed_batch(const DecodeArguments& arguments) {
  const int pieces = arguments.embeddings.pieces();
#pragma unroll 1
  for (int i = blockIdx.x + warp_index() * gridDim.x; i < arguments.batch.tokens * pieces;
       i += kWorkerWarps * gridDim.x)
    embed_piece(arguments.embeddings, arguments.batch, arguments.slots[i / pieces], i / pieces, i % pieces);
}

// The blocks are dealt out to the draws. For a lone token, a block's part is the logits that it wrote itself.
__device__ __forceinline__ void draw_batch(const DecodeArguments& arguments, DrawBlock& block) {
  const int count = max(1, arguments.draw_count), parts = min(static_cast<int>(gridDim.x) / count, kMaxDrawParts);
  const bool has_part = blockIdx.x < arguments.draw_count * parts;
  SharedDraw draw(arguments.sampler, arguments.draws[blockIdx.x % count], blockIdx.x / count, parts, block);
  if (parts < gridDim.x) meet(*arguments.arrivals);
  if (has_part) draw.survey();
  meet(*arguments.arrivals);
  // Nobody reads these any more, and the next launch must not find their tags.
  for (const std::span<uint4> words : arguments.tagged) {
    for (size_t i = blockIdx.x * kWorkerThreads + thread_index(); i < words.size(); i += gridDim.x * kWorkerThreads)
      words.data()[i] = {};
  }
  if (has_part) draw.choose();
}

template <bool kHasExperts, bool kIsPooled, CacheType kCacheType>
__device__ __forceinline__ void work(const DecodeArguments& arguments, DecodeShared& shared) {
  const auto scratch = [&] { return shared.weights.bytes() + arguments.ring_bytes + arguments.codebooks.bytes; };
  embed_batch(arguments);
  meet(*arguments.arrivals);
  uint32_t chunk = 0;
  for (int index = 0; index < arguments.stage_count; ++index) {
    const int warp = warp_index();
    const DecodeStage& stage = shared.stages[shared.stage_ring.acquire(index)];
    const Worker worker{arguments, stage, warp, scratch()};
    if (uniform(stage.is_attention)) {
      visit_stage_layout(uniform(stage.attention.padded_head_size), kCacheType,
                         [&]<class Layout>(Layout) QUERN_INLINE { DecodeAttention<Layout>(worker).run(); });
    } else {
      DecodeProduct<kHasExperts, kIsPooled>(worker, shared.weights, chunk).run();
    }
    worker.note(Moment::kFinished);
    index = uniform(stage.index);  // which frees its register meanwhile
    shared.stage_ring.release(index);
  }
  draw_batch(arguments, *reinterpret_cast<DrawBlock*>(scratch()));
}

// A variant with experts takes dense models too. The portable form has no others, nor is there one for a Q8_0 cache.
template <bool kHasExperts, bool kIsPooled, CacheType kCacheType>
__global__ void __launch_bounds__(kDecodeThreads, 1) decode(const __grid_constant__ DecodeArguments arguments) {
  extern __shared__ __align__(128) std::byte memory[];
  if constexpr (kIsHopper || kHasExperts) {
    DecodeShared& shared = *reinterpret_cast<DecodeShared*>(memory);
    if (thread_index() == 0) shared.stage_ring.initialize(kWorkerWarps);
    if (thread_index() == kWarpSize) shared.weights.initialize();
    fence_for_hardware();
    copy_codebooks(arguments.codebooks, shared.weights.bytes() + arguments.ring_bytes);
    __syncthreads();

    if (const int warp = warp_index(); warp >= kWorkerWarps) {
      give_up_registers<32>();
      if (warp == kWorkerWarps) copy_stages(arguments, shared);
      if (warp == kWorkerWarps + 1)
        shared.weights.stream<kHasExperts>(arguments.copies + blockIdx.x * arguments.copies_stride);
      finish_copies();
    } else {
      take_registers<112>();
      work<kHasExperts, kIsPooled, kCacheType>(arguments, shared);
    }
  }
}

// Each is compiled in a file of its own.
using DecodeFunction = void (*)(DecodeArguments);
DecodeFunction decode_dense();
DecodeFunction decode_pooled();
DecodeFunction decode_experts();
DecodeFunction decode_quantized_cache();

}  // namespace quern::cuda
