#include "backends/cuda/experts/router.h"

#include "backends/cuda/experts/choose.cuh"
#include "backends/cuda/overlap.cuh"

namespace quern::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;

__global__ void __launch_bounds__(kThreads)
    choose_for_tokens(RoutedTokens routed, const float* scores, int stride, int tokens) {
  await_previous_kernel();
  const int token = blockIdx.x * kWarps + warp_index(), used = routed.routing.used;
  if (token >= tokens) return;
  LaneScores own;
  load_scores(routed.routing, own, [&](int expert) {
    return *reinterpret_cast<const float4*>(scores + static_cast<size_t>(token) * stride + expert);
  });
  const Choice choice = choose_experts(routed.routing, own);
  if (lane_index() >= used) return;
  routed.ids[token * used + lane_index()] = choice.expert;
  routed.weights[token * used + lane_index()] = choice.weight;
}

__global__ void __launch_bounds__(kThreads)
    add_results(RoutedTokens routed, const float* results, Batch batch, int width) {
  await_previous_kernel();
  const int token = blockIdx.x, column = 4 * (blockIdx.y * kThreads + threadIdx.x), used = routed.routing.used;
  if (column >= width) return;
  auto* residual =
      reinterpret_cast<float4*>(batch.residual + static_cast<size_t>(token) * batch.residual_stride + column);
  float2 low{residual->x, residual->y}, high{residual->z, residual->w};
#pragma unroll 8
  for (int choice = token * used; choice < (token + 1) * used; ++choice) {
    const float4 v = *reinterpret_cast<const float4*>(
        results + static_cast<size_t>(routed.sorted.slots[choice]) * batch.residual_stride + column);
    low = add_expert(low, {v.x, v.y}, routed.weights[choice]);
    high = add_expert(high, {v.z, v.w}, routed.weights[choice]);
  }
  *residual = {low.x, low.y, high.x, high.y};
}

}  // namespace

Router::Router(Arena& arena, std::span<const Stage> stages, int max_tokens, BlockTokens block_tokens)
    : block_tokens_(std::move(block_tokens)) {
  size_t sorted_size = 0;
  for (const Stage& stage : stages) {
    if (stage.is_attention || !stage.product.is_routed()) continue;
    // Blocks grow with the batch, so the largest batch needn't take the most room.
    for (int tokens = 1; tokens <= max_tokens; ++tokens) {
      const SortedChoices sorted = sized_for(stage.product.routing, tokens);
      max_slots_ = std::max(max_slots_, static_cast<int>(sorted.slot_count()));
      sorted_size = std::max(sorted_size, sorted.size());
    }
  }
  if (max_slots_ == 0) return;
  ids_ = arena.zeros<int>(size_t{kMaxUsedExperts} * max_tokens);
  weights_ = arena.zeros<float>(size_t{kMaxUsedExperts} * max_tokens);
  sorted_ = arena.zeros<int>(sorted_size);
}

SortedChoices Router::sized_for(Routing routing, int tokens) const {
  const int choices = tokens * routing.used;
  return SortedChoices::sized_for(choices, routing.experts, block_tokens_(choices, routing.experts));
}

RoutedTokens Router::route(const Launch& launch, Routing routing, const float* scores, int stride, int tokens) const {
  const RoutedTokens routed{routing, ids_, weights_, sized_for(routing, tokens).stored_in(sorted_)};
  launch_overlapped<choose_for_tokens>(launch, divide_up(tokens, kWarps), kThreads, 0, routed, scores, stride, tokens);
  sort_by_expert(launch, {ids_, DataType::kI32, {1, 1, tokens, routing.used}}, routing.experts, routed.sorted);
  return routed;
}

void add_experts(const Launch& launch, const RoutedTokens& routed, const float* results, const Batch& batch,
                 int width) {
  launch_overlapped<add_results>(launch, dim3(batch.tokens, divide_up(width, 4 * kThreads)), kThreads, 0, routed,
                                 results, batch, width);
}

}  // namespace quern::cuda
