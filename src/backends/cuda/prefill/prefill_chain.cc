#include "backends/cuda/prefill/prefill_chain.h"

#include <algorithm>

namespace quern::cuda {
namespace {

// The others write operands, or add to the residual stream.
bool stores_results(const Product& product) {
  if (product.epilogue == Epilogue::kAccumulate) return product.is_routed();
  return product.epilogue == Epilogue::kStore || product.epilogue == Epilogue::kGateLater;
}

int stride_of(const Product& product) { return round_up(product.outputs(), kTileColumns); }

}  // namespace

PrefillChain::PrefillChain(const Queue& queue, Arena& arena, const DeviceModel& model, int max_tokens)
    : queue_(queue),
      model_(model),
      router_(arena, model.stages, max_tokens, [](int, int) { return Operands::kBlockTokens; }) {
  const size_t tokens = round_up(max_tokens, Operands::kBlockTokens);
  int query_width = 0;
  size_t results = 0, normed = 0, attended = 0, hidden = 0;  // elements
  for (size_t i = 0; i < model.stages.size(); ++i) {
    const Stage& stage = model.stages[i];
    if (stage.is_attention) {
      group_ = std::max(group_, stage.attention.heads / stage.attention.kv_heads);
      query_width = std::max(query_width, stage.attention.heads * stage.attention.padded_head_size);
      continue;
    }
    const Product& product = stage.product;
    const size_t rows = product.is_routed() ? router_.max_slots() : tokens;
    size_t& inputs = product.epilogue != Epilogue::kAccumulate ? normed
                     : model.stages[i - 1].is_attention        ? attended
                                                               : hidden;
    inputs = std::max(inputs, rows * product.matrix.column_tiles * kTileColumns);
    if (&product != &model.output() && stores_results(product)) results = std::max(results, rows * stride_of(product));
  }
  const auto operands = [&](size_t elements) { return arena.zeros<uint4>(elements / 8); };
  results_ = arena.zeros<float>(results);
  queries_ = arena.zeros<half>(tokens * query_width);
  normed_ = operands(normed);
  attended_ = operands(attended);
  hidden_ = operands(hidden);
}

std::vector<AttentionTask> PrefillChain::tasks_for(std::span<const TokenSlot> slots) const {
  const int rows = attention_rows(queue_);
  std::vector<AttentionTask> tasks;
  for (int first = 0, end = 1; end <= std::ssize(slots); ++end) {
    if (!slots[end - 1].is_last) continue;
    // Later rows see more pages, so they start first.
    for (int task = divide_up((end - first) * group_, rows) - 1; task >= 0; --task)
      tasks.push_back({first, end - first, task * rows});
    first = end;
  }
  return tasks;
}

void PrefillChain::run(const Launch& launch, const Batch& batch, std::span<const AttentionTask> tasks) const {
  Operands input{};
  RoutedTokens routed{};
  InputRows results{results_};  // the latest
  for (size_t i = 0; i + 1 < model_.stages.size(); ++i) {
    const Stage &stage = model_.stages[i], &next = model_.stages[i + 1];
    if (stage.is_attention) {
      input = {attended_, next.product.matrix.column_tiles};
      run_attention(launch, stage.attention, batch, tasks, results, {.operands = input});
      continue;
    }
    Product product = stage.product;
    const bool accumulates = product.epilogue == Epilogue::kAccumulate;
    if (!product.is_routed()) routed = {};
    if (product.is_routed() && !accumulates)
      routed = router_.route(launch, product.routing, results_, results.stride, batch.tokens);
    const int tokens = product.is_routed() ? static_cast<int>(routed.sorted.slot_count()) : batch.tokens;

    if (!accumulates) {
      input = {normed_, product.matrix.column_tiles};
      prepare_operands(
          launch, product,
          {batch.residual, batch.residual_stride, routed.sorted.members, std::max(1, product.routing.used)}, tokens,
          input);
    } else if (product.gates_input) {
      input = {hidden_, product.matrix.column_tiles};
      prepare_operands(launch, product, results, tokens, input);
    }

    ProductOutput output{batch.residual, batch.residual_stride};
    if (stores_results(product)) {
      product.epilogue = Epilogue::kStore;
      output = {results_, results.stride = stride_of(product)};
    } else if (!accumulates) {
      output = {.operands = {hidden_, next.product.matrix.column_tiles}, .operand_scale = next.product.input_scale};
    }
    multiply(launch, product, input, tokens, output, routed.sorted.experts);
    input = output.operands;
    if (product.is_routed() && accumulates) add_experts(launch, routed, results_, batch, product.outputs());
  }
}

void PrefillChain::run_attention(const Launch& launch, const Attention& attention, const Batch& batch,
                                 std::span<const AttentionTask> tasks, InputRows input,
                                 const ProductOutput& output) const {
  prepare_heads(launch, attention, batch, input.values, input.stride, queries_);
  attend(launch, attention, batch, tasks, queries_, output);
}

void PrefillChain::write_logits(const Launch& launch, const Batch& batch, std::span<const int> rows, float* logits,
                                int stride) const {
  const Product& product = model_.output();
  const Operands normed{normed_, product.matrix.column_tiles};
  prepare_operands(launch, product, {batch.residual, batch.residual_stride, rows.data()}, static_cast<int>(rows.size()),
                   normed);
  multiply(launch, product, normed, static_cast<int>(rows.size()), {logits, stride});
}

}  // namespace quern::cuda
