#include "backends/cuda/decode/decode.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "backends/cuda/decode/decode_kernel.cuh"

namespace quern::cuda {
namespace {

constexpr int kMostUnpooledTokens = 2;
constexpr int kMostSweepBits = 4;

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

template <class T>
std::span<uint4> as_words(T* data, size_t count) {
  return {reinterpret_cast<uint4*>(data), count * sizeof(T) / sizeof(uint4)};
}

}  // namespace

DecodeKernel::DecodeKernel(const Queue& queue, Arena& arena, const DeviceModel& model, const Batch& batch,
                           const DrawArguments& sampler)
    : queue_(queue),
      arena_(arena),
      cache_type_(model.cache_type),
      has_dense_variants_(queue.is_hopper() && !model.has_experts && cache_type_ == CacheType::kF16) {
  const std::vector<DecodeStage> stages =
      link_stages(model.stages, {batch.residual, batch.residual_stride}, {sampler.logits, sampler.stride});
  arguments_.stages = arena.upload(stages);
  arguments_.stage_count = static_cast<int>(stages.size());
  arguments_.splits = arena.zeros<float>(size_t{kMaxDecodeTokens} * arguments_.splits_stride);
  arguments_.codebooks = products_.back().matrix.codebooks;  // those of all earlier matrices come first
  arguments_.arrivals = arena.zeros<uint64_t>(1);
  arguments_.embeddings = model.embeddings;
  const int most_tokens = model.has_experts ? 1 : has_dense_variants_ ? kMaxDecodeTokens : kMostUnpooledTokens;
  for (int tokens = 1; tokens <= most_tokens; ++tokens) shapes_[tokens - 1] = shape_for(tokens, stages);
}

std::vector<DecodeStage> DecodeKernel::link_stages(std::vector<Stage> stages, Relay input, Relay logits) {
  for (Stage& stage : stages) {
    if (stage.is_attention) continue;
    products_.push_back(stage.product);
    stage.product = spread_over_experts(stage.product);
  }
  const int width = widest_results(stages), blocks = queue_.multiprocessors();
  relays_stride_ = kRelayBuffers * width;
  relays_ = arena_.zeros<float>(size_t{kMaxDecodeTokens} * relays_stride_);
  // Pools take turns as relays do, and are safe for the same reason.
  const size_t pool_tiles = divide_up(width, kTileColumns), flags = kMaxDecodeTokens * pool_tiles;
  auto* const pools = arena_.zeros<PooledInputs>(kRelayBuffers * pool_tiles);
  pool_flags_ = {arena_.zeros<uint64_t>(kRelayBuffers * flags), kRelayBuffers * flags};

  std::vector<DecodeStage> linked;
  for (const Stage& plain : stages) {
    const uint32_t index = linked.size(), buffer = index % kRelayBuffers;
    const Relay output = &plain == &stages.back() ? logits
                                                  : Relay{relays_ + buffer * width, relays_stride_,
                                                          index / kRelayBuffers + 1, Relay::kTagMask};
    DecodeStage stage{plain,  static_cast<int>(index),     std::exchange(input, output),
                      output, pools + buffer * pool_tiles, &pool_flags_[buffer * flags]};
    if (stage.is_attention) {
      share_out_attention(stage, blocks);
      arguments_.splits_stride = std::max(arguments_.splits_stride, split_floats(stage.attention, blocks));
    } else {
      stage.most_tiles = divide_up(stage.product.matrix.row_tiles, blocks);
      if (stage.product.is_routed() && stage.product.epilogue == Epilogue::kAccumulate) {
        link_experts(linked[index - 2], linked[index - 1], stage);
      }
    }
    linked.push_back(stage);
  }
  return linked;
}

DecodeShape DecodeKernel::shape_for(int tokens, const std::vector<DecodeStage>& stages) const {
  const int room = queue_.shared_bytes() - static_cast<int>(sizeof(DecodeShared)) - arguments_.codebooks.bytes;
  DecodeShape shape{.pools_inputs = has_dense_variants_ && tokens > kMostUnpooledTokens,
                    .token_bits = static_cast<int>(std::bit_width(static_cast<unsigned>(tokens - 1)))};
  const int fetches = queue_.is_hopper() ? kWarpFetches : kWarpFetches / 2;
  shape.fetch_tiles = shape.pools_inputs ? INT_MAX : std::max(kBandTiles, kWorkerWarps * fetches >> shape.token_bits);
  // In the epilogue, each pair of rows has a thread for each token.
  shape.sweep_bits = kMostSweepBits;
  while ((kTilePairs << shape.token_bits << shape.sweep_bits) > kWorkerThreads ||
         (tokens * static_cast<int>(sizeof(PartialSums)) << shape.sweep_bits) > room / 3)
    --shape.sweep_bits;

  int scratch_bytes = sizeof(DrawBlock), tile_bytes = 0;
  for (const DecodeStage& stage : stages) {
    scratch_bytes =
        std::max(scratch_bytes, stage.is_attention ? attention_scratch_bytes(stage)
                                                   : ProductScratch(shape, tokens, stage, shape.pools_inputs).end);
    if (!stage.is_attention) tile_bytes = std::max(tile_bytes, stage.product.matrix.largest_tile_bytes());
  }
  shape.ring_bytes = room - round_up(scratch_bytes, 128);
  if (shape.ring_bytes < 2 * kChunkTiles * tile_bytes) shape.ring_bytes = 0;
  return shape;
}

void DecodeKernel::launch(const Batch& batch, std::span<const TokenSlot> slots, const DrawArguments& sampler,
                          std::span<const DrawTask> draws) {
  DecodeShape& shape = shapes_[batch.tokens - 1];
  const DecodeFunction kernel = cache_type_ != CacheType::kF16 ? decode_quantized_cache()
                                : !has_dense_variants_         ? decode_experts()
                                : shape.pools_inputs           ? decode_pooled()
                                                               : decode_dense();
  if (shape.copies == nullptr) {
    allow_all_shared_memory(kernel, queue_);
    const WeightSchedule schedule =
        schedule_weights(products_, queue_.multiprocessors(), shape.ring_bytes, 1 << shape.sweep_bits);
    shape.copies = arena_.upload(schedule.copies);
    shape.copies_stride = schedule.stride;
  }
  static_cast<DecodeShape&>(arguments_) = shape;
  arguments_.batch = batch;
  std::ranges::copy(slots, arguments_.slots);
  arguments_.sampler = sampler;
  std::ranges::copy(draws, arguments_.draws);
  arguments_.draw_count = static_cast<int>(draws.size());
  arguments_.tagged[0] = as_words(relays_, slots.size() * relays_stride_);
  arguments_.tagged[1] =
      as_words(arguments_.splits, std::ranges::any_of(slots, is_split) ? slots.size() * arguments_.splits_stride : 0);
  arguments_.tagged[2] = as_words(pool_flags_.data(), shape.pools_inputs ? pool_flags_.size() : 0);
  // Blocks wait for each other, so all must be resident at once, whoever else uses the GPU.
  void* parameters[] = {&arguments_};
  check(cudaLaunchCooperativeKernel(kernel, queue_.multiprocessors(), kDecodeThreads, parameters, queue_.shared_bytes(),
                                    queue_.stream()),
        "launching the decode kernel");
}

}  // namespace quern::cuda
