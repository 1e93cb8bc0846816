#include "backends/cuda/prefill_chain.h"

#include <algorithm>

namespace quern::cuda {

PrefillChain::PrefillChain(const Queue& queue, Arena& arena, const DeviceModel& model, int max_tokens)
    : queue_(queue), model_(model) {
  int query_width = 0, attended_tiles = 0, hidden_tiles = 0;
  for (size_t i = 1; i < model.stages.size(); ++i) {
    const Stage &stage = model.stages[i], &previous = model.stages[i - 1];
    if (stage.is_attention || stage.product.gates_input)
      results_stride_ = std::max(results_stride_, previous.product.outputs());
    if (stage.is_attention) {
      group_ = std::max(group_, stage.attention.heads / stage.attention.kv_heads);
      query_width = std::max(query_width, stage.attention.heads * stage.attention.padded_head_size);
    } else if (stage.product.epilogue == Epilogue::kAccumulate) {
      int& tiles = previous.is_attention ? attended_tiles : hidden_tiles;
      tiles = std::max(tiles, stage.product.matrix.column_tiles);
    }
  }
  const size_t tokens = round_up(max_tokens, Operands::kBlockTokens);
  const auto operands = [&](int column_tiles) { return arena.zeros<uint4>(tokens * column_tiles * kTileColumns / 8); };
  results_ = arena.zeros<float>(tokens * results_stride_);
  queries_ = arena.zeros<half>(tokens * query_width);
  normed_ = operands(model.output().matrix.column_tiles);
  attended_ = operands(attended_tiles);
  hidden_ = operands(hidden_tiles);
  prepare_attention_kernel(queue);
}

void PrefillChain::add_tasks(int first_token, int tokens, std::vector<AttentionTask>& tasks) const {
  // Later rows see more pages, so they start first.
  for (int task = divide_up(tokens * group_, kAttentionRows) - 1; task >= 0; --task) {
    tasks.push_back({first_token, tokens, task * kAttentionRows});
  }
}

void PrefillChain::run(const Launch& launch, const Batch& batch, std::span<const AttentionTask> tasks) const {
  Operands input{};
  for (size_t i = 0; i + 1 < model_.stages.size(); ++i) {
    const Stage &stage = model_.stages[i], &next = model_.stages[i + 1];
    if (stage.is_attention) {
      input = {attended_, next.product.matrix.column_tiles};
      prepare_heads(queue_, stage.attention, batch, results_, results_stride_, queries_);
      attend(queue_, stage.attention, batch, tasks, queries_, input);
      continue;
    }
    const Product& product = stage.product;
    if (product.gates_input) {
      input = {hidden_, product.matrix.column_tiles};
      prepare_operands(launch, product, {results_, results_stride_}, batch.tokens, input);
    }
    if (product.epilogue == Epilogue::kAccumulate) {
      multiply(launch, product, input, batch.tokens, {batch.residual, batch.residual_stride});
      continue;
    }
    const Operands normed{normed_, product.matrix.column_tiles};
    prepare_operands(launch, product, {batch.residual, batch.residual_stride}, batch.tokens, normed);
    if (product.epilogue == Epilogue::kStore) {
      multiply(launch, product, normed, batch.tokens, {results_, results_stride_});
    } else {
      input = {hidden_, next.product.matrix.column_tiles};
      multiply(launch, product, normed, batch.tokens, {.operands = input, .operand_scale = next.product.input_scale});
    }
  }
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
