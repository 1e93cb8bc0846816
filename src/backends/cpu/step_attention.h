#pragma once

#include "backends/cpu/attention.h"
#include "backends/cpu/kv_cache.h"

namespace quern::cpu {

// The attention of a plan's steps, over the executor's cache.
class StepAttention final : AttentionJob {
 public:
  StepAttention(const KvCache& cache, Target target, ThreadPool& pool) : cache_(cache), attention_(target, pool) {}

  // Replaces each query with its average of the values.
  void attend(const AttentionStep& step, std::span<const TokenPlace> places, Rows queries);

 private:
  [[nodiscard]] const std::byte* page(int64_t token, int kv_head, int position) const override;
  void read_query(int64_t token, int head, std::span<float> query) const override;
  void write_result(int64_t token, int head, std::span<const float> result) const override;

  const KvCache& cache_;
  Attention attention_;

  // Of the call in progress.
  const AttentionStep* step_ = nullptr;
  std::span<const TokenPlace> places_;
  Rows queries_;
};

}  // namespace quern::cpu
