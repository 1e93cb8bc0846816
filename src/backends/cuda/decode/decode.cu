#include "backends/cuda/decode/decode.h"

#include <cutlass/arch/reg_reconfig.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "backends/cuda/attention/decode_attention.cuh"
#include "backends/cuda/decode/decode_product.cuh"
#include "backends/cuda/shared_ring.cuh"

namespace quern::cuda {
namespace {

// The copier has a warpgroup to itself, which can then give up its registers.
constexpr int kThreads = kWorkerThreads + 4 * kWarpSize;
constexpr int kStageSlots = 8;

// The ring's bytes follow, then the codebooks, and then the scratch space of whichever stage is running.
struct Shared {
  SharedRing<kStageSlots> stage_ring;
  DecodeStage stages[kStageSlots];
  alignas(128) WeightRing weights;
};
static_assert(sizeof(WeightRing) % 128 == 0);

__device__ void copy_stages(const DecodeArguments& arguments, Shared& shared) {
  for (int index = 0; index < arguments.stage_count; ++index) {
    const Barrier& filled = shared.stage_ring.reserve(index, sizeof(DecodeStage));
    bulk_copy(&shared.stages[index % kStageSlots], &arguments.stages[index], sizeof(DecodeStage), filled);
  }
}

template <bool kHasExperts>
__device__ __forceinline__ void work(const DecodeArguments& arguments, Shared& shared, int warp) {
  uint32_t chunk = 0;
  for (int index = 0; index < arguments.stage_count; ++index) {
    const DecodeStage& stage = shared.stages[shared.stage_ring.acquire(index)];
    const Worker worker{arguments, stage, index, warp,
                        shared.weights.bytes() + arguments.ring_bytes + arguments.codebooks.bytes};
    if (uniform(stage.is_attention)) {
      visit_head_size(uniform(stage.attention.padded_head_size),
                      [&](auto size) { DecodeAttention<size>(worker).run(); });
    } else {
      DecodeProduct<kHasExperts>(worker, shared.weights, chunk).run();
    }
    worker.note(Moment::kFinished);
    shared.stage_ring.release(index);
  }
}

// Each branch counts, so dense models have a kernel without those for experts.
template <bool kHasExperts>
__global__ void __launch_bounds__(kThreads, 1) decode(const __grid_constant__ DecodeArguments arguments) {
  extern __shared__ __align__(128) std::byte memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) shared.stage_ring.initialize(kWorkerWarps);
  if (threadIdx.x == kWarpSize) shared.weights.initialize();
  cutlass::arch::fence_view_async_shared();
  copy_codebooks(arguments.codebooks, shared.weights.bytes() + arguments.ring_bytes);
  __syncthreads();

  if (const int warp = warp_index(); warp >= kWorkerWarps) {
    cutlass::arch::warpgroup_reg_dealloc<32>();
    if (threadIdx.x == kWorkerThreads) copy_stages(arguments, shared);
    if (warp == kWorkerWarps + 1)
      shared.weights.stream<kHasExperts>(arguments.copies + blockIdx.x * arguments.copies_stride);
  } else {
    cutlass::arch::warpgroup_reg_alloc<112>();
    work<kHasExperts>(arguments, shared, warp);
  }
}

void shape_for(int tokens, DecodeArguments& arguments) {
  arguments.batch.tokens = tokens;
  arguments.token_bits = std::bit_width(static_cast<unsigned>(tokens - 1));
  arguments.fetch_tiles = kWorkerWarps * kWarpFetches >> arguments.token_bits;
}

// The gate and up rows read what the router read. That is safe until the down product writes over it (relay.cuh).
void link_experts(const DecodeStage& router, DecodeStage& up, const DecodeStage& down) {
  const PackedMatrix& columns = down.product.matrix;
  const int places = up.product.routing.places();
  up.scores = std::exchange(up.input, router.input);
  up.routing_blocks = std::max(up.product.matrix.row_tiles, columns.row_tiles);
  const auto expert_bytes = [&](const PackedMatrix& matrix, int index) {
    const MatrixPart& part = matrix.parts[index];
    return int64_t{part.end_row_tile - part.first_row_tile} * matrix.column_tiles * part.tile_bytes / places;
  };
  for (int part = 0; part + 1 < kRoutedParts; ++part) up.expert_bytes[part] = expert_bytes(up.product.matrix, part);
  up.expert_bytes[kRoutedParts - 1] = expert_bytes(columns, 0);
  up.down_tile_bytes = columns.parts[0].tile_bytes;
}

}  // namespace

DecodeKernel::DecodeKernel(const Queue& queue, Arena& arena, const std::vector<Stage>& stages, const Batch& batch,
                           float* logits, int logits_stride)
    : queue_(queue), arena_(arena) {
  std::vector<Stage> spread = stages;
  for (Stage& stage : spread) {
    if (stage.is_attention) continue;
    products_.push_back(stage.product);
    stage.product = spread_over_experts(stage.product);
  }
  arguments_.codebooks = products_.back().matrix.codebooks;  // those of all earlier matrices come first
  const int width = widest_results(spread), blocks = queue.multiprocessors();
  relays_stride_ = kRelayBuffers * width;
  relays_ = arena.zeros<float>(size_t{kMaxDecodeTokens} * relays_stride_);

  std::vector<DecodeStage> linked;
  Relay input{batch.residual, batch.residual_stride};
  for (const Stage& plain : spread) {
    const uint32_t index = linked.size();
    DecodeStage stage{plain, input};
    input = stage.output = &plain == &spread.back() ? Relay{logits, logits_stride}
                                                    : Relay{relays_ + index % kRelayBuffers * width, relays_stride_,
                                                            index / kRelayBuffers + 1, Relay::kTagMask};
    if (stage.is_attention) {
      share_out_attention(stage, blocks);
      arguments_.splits_stride = std::max(arguments_.splits_stride, split_floats(stage.attention, blocks));
    } else {
      stage.most_tiles = divide_up(stage.product.matrix.row_tiles, blocks);
      if (stage.product.is_routed() && stage.product.epilogue == Epilogue::kAccumulate) {
        link_experts(linked[index - 2], linked[index - 1], stage);
      }
    }
    for (int tokens = 1; tokens <= kMaxDecodeTokens; tokens *= 2) {
      shape_for(tokens, arguments_);
      const int bytes = stage.is_attention ? attention_scratch_bytes(stage) : ProductScratch(arguments_, stage).end;
      int& most = shapes_[arguments_.token_bits].scratch_bytes;
      most = std::max(most, round_up(bytes, 128));
    }
    linked.push_back(stage);
  }
  arguments_.stages = arena.upload(linked);
  arguments_.stage_count = static_cast<int>(linked.size());
  arguments_.splits = arena.zeros<float>(size_t{kMaxDecodeTokens} * arguments_.splits_stride);
  kernel_ = std::ranges::any_of(products_, &Product::is_routed) ? decode<true> : decode<false>;
  allow_all_shared_memory(kernel_, queue);
}

void DecodeKernel::launch(const Batch& batch, std::span<const TokenSlot> slots) {
  arguments_.batch = batch;
  std::copy(slots.begin(), slots.end(), arguments_.slots);
  shape_for(batch.tokens, arguments_);
  Shape& shape = shapes_[arguments_.token_bits];
  arguments_.ring_bytes = queue_.shared_bytes() - sizeof(Shared) - arguments_.codebooks.bytes - shape.scratch_bytes;
  if (shape.copies == nullptr) {
    const WeightSchedule schedule = schedule_weights(products_, queue_.multiprocessors(), arguments_.ring_bytes);
    shape.copies = arena_.upload(schedule.copies);
    shape.copies_stride = schedule.stride;
  }
  arguments_.copies = shape.copies;
  arguments_.copies_stride = shape.copies_stride;
  // Blocks wait for each other, so all must be resident at once, whoever else uses the GPU.
  void* parameters[] = {&arguments_};
  check(cudaLaunchCooperativeKernel(kernel_, queue_.multiprocessors(), kThreads, parameters, queue_.shared_bytes(),
                                    queue_.stream()),
        "launching the decode kernel");
}

void DecodeKernel::clear() {
  const int tokens = arguments_.batch.tokens;
  const auto wipe = [&](float* buffer, int stride) {
    check(cudaMemsetAsync(buffer, 0, sizeof(float) * stride * tokens, queue_.stream()), "clearing GPU memory");
  };
  wipe(relays_, relays_stride_);
  if (std::any_of(arguments_.slots, arguments_.slots + tokens, is_split))
    wipe(arguments_.splits, arguments_.splits_stride);
}

}  // namespace quern::cuda
