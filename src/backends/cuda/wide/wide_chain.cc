#include "backends/cuda/wide/wide_chain.h"

#include <algorithm>

#include "backends/cuda/attention/wide_attention.h"
#include "backends/cuda/wide/hand_over.h"

namespace quern::cuda {

static_assert(WideChain::kMaxTokens <= kMaxWideAttentionTokens);

WideChain::WideChain(const Queue& queue, Arena& arena, const DeviceModel& model, int max_tokens)
    : model_(model),
      is_hopper_(queue.is_hopper()),
      router_(arena, model.stages, max_tokens,
              [is_hopper = is_hopper_](int choices, int experts) {
                return wide_expert_tokens(choices, experts, is_hopper);
              }),
      rows_stride_(widest_results(model.stages)) {
  // Equal blocks may pad fewer tokens to more slots than they would pad this many.
  const int most = most_wide_tokens(is_hopper_), tokens = max_tokens <= most ? max_tokens : round_up(max_tokens, most);
  size_t inputs = 0, sums = 0, split_floats = 0;
  for (const Stage& stage : model.stages) {
    if (stage.is_attention) {
      split_floats = std::max<size_t>(split_floats, wide_split_floats(stage.attention, queue.multiprocessors()));
      continue;
    }
    const WideProduct product =
        wide_product(stage.product, tokens, {router_.max_slots() / WideInputs::kTokens, WideInputs::kTokens});
    inputs = std::max(inputs, product.input_count());
    sums = std::max(sums, product.sum_count());
  }
  const size_t rows = std::max(max_tokens, router_.max_slots());
  prepare_hand_over();
  inputs_ = arena.zeros<WideInputs>(inputs);
  sums_ = arena.zeros<float2>(sums);
  squares_ = arena.zeros<float>(rows * model.output().matrix.column_tiles);
  splits_ = arena.zeros<float>(max_tokens * split_floats);
  results_ = arena.zeros<float>(rows * rows_stride_);
  attended_ = arena.zeros<float>(static_cast<size_t>(max_tokens) * rows_stride_);
}

WideProduct WideChain::wide_product(const Product& product, int tokens, const SortedChoices& sorted) const {
  if (product.is_routed()) {
    // In the decode kernel, the experts' down columns share the partial sums.
    const int partials = kPartialSums / (product.epilogue == Epilogue::kAccumulate ? product.routing.places() : 1);
    return {product.matrix, sorted.blocks, sorted.block_tokens, product.splits, partials, {sorted.experts},
            inputs_,        sums_};
  }
  const int block_tokens = wide_block_tokens(tokens, is_hopper_), blocks = divide_up(tokens, block_tokens);
  return {product.matrix, blocks, block_tokens, product.splits, kPartialSums, {.run = blocks}, inputs_, sums_};
}

void WideChain::run(const Launch& launch, const Batch& batch, std::span<const TokenSlot> slots, float* logits,
                    int logits_stride) const {
  const auto attend = [&](const Attention& attention) {
    attend_wide(launch, {attention, batch, results_, attended_, rows_stride_, splits_}, slots);
  };
  run_stages(launch, batch, model_.stages, attend, logits, logits_stride);
}

void WideChain::run_prompts(const Launch& launch, const Batch& batch, const PrefillChain& prefill,
                            std::span<const AttentionTask> tasks) const {
  const auto attend = [&](const Attention& attention) {
    prefill.run_attention(launch, attention, batch, tasks, {results_, rows_stride_}, {attended_, rows_stride_});
  };
  run_stages(launch, batch, std::span(model_.stages).first(model_.stages.size() - 1), attend, batch.residual,
             batch.residual_stride);
}

void WideChain::run_stages(const Launch& launch, const Batch& batch, std::span<const Stage> stages,
                           const std::function<void(const Attention&)>& attend, float* rows, int stride) const {
  // Each stage leaves here what is still to be done with its results.
  HandOver step{.tokens = batch.tokens,
                .rows = batch.residual,
                .stride = batch.residual_stride,
                .is_first = true,
                .squares = squares_};
  const auto write_rows = [&] {
    if (step.finishes) hand_over(launch, step);
    step.finishes = false;
  };
  bool is_first = true;  // until something is added to the residual stream
  for (const Stage& stage : stages) {
    if (stage.is_attention) {
      write_rows();
      attend(stage.attention);
      step.rows = attended_;
      continue;
    }
    const Product& product = stage.product;
    const bool accumulates = product.epilogue == Epilogue::kAccumulate;
    if (product.is_routed() && !accumulates) {
      write_rows();
      step.routed = router_.route(launch, product.routing, results_, rows_stride_, batch.tokens);
      step.tokens = static_cast<int>(step.routed.sorted.slot_count());
      step.rows = batch.residual, step.stride = batch.residual_stride, step.is_first = is_first;
    }
    if (!product.takes_tiles_alone()) write_rows();
    const WideProduct wide = wide_product(product, batch.tokens, step.routed.sorted);
    step.prepares = true, step.next = product, step.inputs = wide;
    hand_over(launch, step);
    multiply(launch, wide);

    step.prepares = step.is_first = false;
    step.finishes = true, step.finished = product, step.sums = wide;
    step.rows = accumulates ? batch.residual : results_;
    step.stride = accumulates ? batch.residual_stride : rows_stride_;
    if (accumulates) step.tokens = batch.tokens, is_first = false;
  }
  step.rows = rows, step.stride = stride;
  write_rows();
}

}  // namespace quern::cuda
