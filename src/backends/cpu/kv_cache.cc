#include "backends/cpu/kv_cache.h"

namespace quern::cpu {

KvCache::KvCache(const Plan& plan, int pages, Target target, ThreadPool& pool)
    : kernels_(attention_kernels_for(target)),
      row_kernels_(row_kernels_for(target)),
      pool_(pool),
      key_halves_(pool.threads()) {
  for (const Step& step : plan.steps) {
    if (const auto* attention = std::get_if<AttentionStep>(&step)) {
      step_starts_[attention] = page_size_;
      page_size_ += attention->kv_heads * HeadPage{attention->head_size}.size();
    }
  }
  memory_.reserve<Half>(pages * page_size_);
}

void KvCache::append(const AttentionStep& step, std::span<const TokenPlace> tokens, Rows queries, Rows keys,
                     Rows values) {
  if (rotations_.size() < tokens.size()) rotations_.resize(tokens.size());
  const HeadPage layout{step.head_size};
  const size_t size = step.head_size;
  const size_t group_size = step.heads / step.kv_heads * size;  // of the queries that share a key
  pool_.for_each(std::ssize(tokens), [&](int64_t token, int thread) {
    const TokenPlace place = tokens[token];
    const Rotations rotations = rotations_[token].move_to(place.position, step.rope, row_kernels_);
    const auto prepare = [&](const std::optional<Norm>& norm, float* head) {
      if (norm) row_kernels_.normalize(*norm, head, head);
      row_kernels_.rotate(step.rope.layout, rotations, head, head);
    };
    for (int head = 0; head < step.heads; ++head) prepare(step.query_norm, queries[token] + head * size);

    const int slot = place.position % kPageTokens;
    auto* halves = key_halves_[thread].reserve<Half>(layout.value_stride());
    for (int head = 0; head < step.kv_heads; ++head) {
      float* key = keys[token] + head * size;
      prepare(step.key_norm, key);
      kernels_.steer_key({key, size}, {queries[token] + head * group_size, group_size});
      kernels_.to_halves({key, size}, halves);
      Half* target = page(step, head, place);
      for (size_t i = 0; i < size; ++i) target[i * kPageTokens + slot] = halves[i];
      kernels_.to_halves({values[token] + head * size, size},
                         target + layout.values_start() + slot * layout.value_stride());
    }
  });
}

Rotations KvCache::Rotation::move_to(int new_position, const Rope& rope, const RowKernels& kernels) {
  const int64_t pairs = std::ssize(rope.frequencies);
  values.resize(2 * pairs);
  const Rotations rotations{pairs, values.data(), values.data() + pairs};
  if (position == new_position && frequencies == rope.frequencies) return rotations;
  kernels.find_rotations(new_position, rope.frequencies.data(), 1, rotations);
  frequencies = rope.frequencies;
  position = new_position;
  return rotations;
}

}  // namespace quern::cpu
