#include "backends/cpu/kv_cache.h"

#include <cmath>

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
    Rotation& rotation = rotations_[token];
    rotation.move_to(place.position, step.rope);
    const auto prepare = [&](const std::optional<Norm>& norm, float* head) {
      if (norm) row_kernels_.normalize(*norm, head, head);
      rotation.apply(step.rope.layout, head);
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

void KvCache::Rotation::move_to(int new_position, const Rope& rope) {
  if (position == new_position && frequencies == rope.frequencies) return;
  cosines.clear();
  sines.clear();
  for (const double frequency : rope.frequencies) {
    cosines.push_back(static_cast<float>(std::cos(new_position * frequency)));
    sines.push_back(static_cast<float>(std::sin(new_position * frequency)));
  }
  frequencies = rope.frequencies;
  position = new_position;
}

void KvCache::Rotation::apply(RopeLayout layout, float* head) const {
  const auto turn = [&](size_t pair, float& first, float& second) {
    const float turned = first * cosines[pair] - second * sines[pair];
    second = first * sines[pair] + second * cosines[pair];
    first = turned;
  };
  const size_t pairs = cosines.size();
  if (layout == RopeLayout::kAdjacent) {
    for (size_t pair = 0; pair < pairs; ++pair) turn(pair, head[2 * pair], head[2 * pair + 1]);
  } else {
    for (size_t pair = 0; pair < pairs; ++pair) turn(pair, head[pair], head[pair + pairs]);
  }
}

}  // namespace quern::cpu
