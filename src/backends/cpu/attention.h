#pragma once

#include <array>
#include <span>
#include <vector>

#include "backends/cpu/kv_cache.h"

namespace quern::cpu {

// Causal attention over the cache. A long context is split among threads where there is too little other work.
// The segments and the order of their merging are the same either way, and so are the results.
class Attention {
 public:
  Attention(const KvCache& cache, Target target, ThreadPool& pool);

  // Replaces each query with its average of the values.
  void attend(const AttentionStep& step, std::span<const TokenPlace> tokens, Rows queries);

 private:
  // The queries that consecutive tokens of one segment put to one head of the cache.
  struct Block {
    int first_token, tokens, head, segments;
    int unfinished_segments;
    size_t first_result;  // in results_, when split
  };
  struct SegmentTask {
    int block, segment;
  };
  // A block's sums and states, for one segment or for several merged.
  struct Result {
    float* sums;
    SoftmaxState* states;
  };
  struct Results {
    Buffer sums, states;
  };
  struct Scratch {
    Buffer queries, visible, scores;
    Results results;
  };

  using SegmentPages = std::array<const Half*, kSegmentTokens / kPageTokens>;

  void cut_blocks();
  void attend_whole_blocks();
  void attend_by_segment();
  void gather_queries(const Block& block, Scratch& scratch) const;
  std::span<const Half*> find_pages(const Block& block, int head, int segment, SegmentPages& pages) const;
  void attend_to_segment(const Block& block, int segment, Scratch& scratch, Result result) const;
  void merge(const Block& block, Result earlier, Result later) const;
  void finish(const Block& block, Result result) const;

  void reserve(Results& results, size_t queries) const;
  [[nodiscard]] Result result_at(const Results& results, size_t query) const;
  [[nodiscard]] int query_count(const Block& block) const { return block.tokens * group_; }
  [[nodiscard]] float* query_of(const Block& block, int query) const;

  const KvCache& cache_;
  const AttentionKernels& kernels_;
  ThreadPool& pool_;
  std::vector<Scratch> scratch_;  // for each thread
  Results results_;

  // Of the call in progress.
  const AttentionStep* step_ = nullptr;
  std::span<const TokenPlace> tokens_;
  Rows queries_;
  HeadPage layout_{};
  int group_ = 0;  // query heads for each head of the cache
  std::vector<Block> blocks_;
  std::vector<SegmentTask> tasks_;
};

}  // namespace quern::cpu
