#include "backends/cpu/step_attention.h"

#include <algorithm>

namespace quern::cpu {

void StepAttention::attend(const AttentionStep& step, std::span<const TokenPlace> places, Rows queries) {
  step_ = &step;
  places_ = places;
  queries_ = queries;
  layout = cache_.layout(step);
  heads = step.heads;
  kv_heads = step.kv_heads;
  rules = {.scale = step.score_scale};
  tokens.clear();
  for (const auto [sequence, position] : places) {
    tokens.push_back({sequence - places.front().sequence, position, position + 1});
  }
  attention_.attend(*this);
}

const std::byte* StepAttention::page(int64_t token, int kv_head, int position) const {
  return cache_.page(*step_, kv_head, {places_[token].sequence, position});
}

void StepAttention::read_query(int64_t token, int head, std::span<float> query) const {
  std::copy_n(queries_[token] + head * query.size(), query.size(), query.begin());
}

void StepAttention::write_result(int64_t token, int head, std::span<const float> result) const {
  std::ranges::copy(result, queries_[token] + head * result.size());
}

}  // namespace quern::cpu
