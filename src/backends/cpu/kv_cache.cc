#include "backends/cpu/kv_cache.h"

#include <fmt/core.h>

#include "quern/error.h"

namespace quern::cpu {

KvCache::KvCache(const Plan& plan, int pages, CacheType type, Target target, ThreadPool& pool)
    : type_(type),
      kernels_(attention_kernels_for(target)),
      row_kernels_(row_kernels_for(target)),
      pool_(pool),
      writers_(pool.threads(), PageWriter(target)) {
  for (const Step& step : plan.steps) {
    if (const auto* attention = std::get_if<AttentionStep>(&step)) {
      if (layout(*attention).scaled_blocks() > kMostScaledBlocks) {
        throw Error(fmt::format("a Q8_0 cache takes heads of up to {}, not {}", kMostScaledBlocks * Q8_0::kBlockWeights,
                                attention->head_size));
      }
      step_starts_[attention] = page_bytes_;
      page_bytes_ += attention->kv_heads * layout(*attention).bytes();
    }
  }
  memory_.reserve<std::byte>(pages * page_bytes_);
}

void KvCache::append(const AttentionStep& step, std::span<const TokenPlace> tokens, Rows queries, Rows keys,
                     Rows values) {
  if (rotations_.size() < tokens.size()) rotations_.resize(tokens.size());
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

    for (int head = 0; head < step.kv_heads; ++head) {
      float* key = keys[token] + head * size;
      prepare(step.key_norm, key);
      kernels_.steer_key({key, size}, {queries[token] + head * group_size, group_size});
      writers_[thread].write(layout(step), page(step, head, place), place.position, {key, size},
                             {values[token] + head * size, size});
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
