#pragma once

#include <array>
#include <span>
#include <vector>

#include "backends/cpu/attention_kernels.h"
#include "backends/cpu/thread_pool.h"

namespace quern::cpu {

// The variants of attention. quern/attention.h defines them.
struct ScoreRules {
  float scale;
  bool causal = true;
  int window = 0;
  float soft_cap = 0, alibi_max_bias = 0;
  bool has_mask = false;
  std::span<const float> sinks;  // for each head, or empty
};

// A sequence's tokens are neighbours, at consecutive positions.
struct QueryToken {
  int64_t sequence;
  int position;
  int length;  // the positions that its sequence has in the cache
};

// What the engine and the stand-alone operation each give to Attention. Several threads call it at once.
class AttentionJob {
 public:
  virtual ~AttentionJob() = default;

  // The page that holds a position of a token's sequence.
  [[nodiscard]] virtual const std::byte* page(int64_t token, int kv_head, int position) const = 0;
  virtual void read_query(int64_t token, int head, std::span<float> query) const = 0;
  // The query is not read again.
  virtual void write_result(int64_t token, int head, std::span<const float> result) const = 0;
  virtual void read_mask(int64_t /*token*/, int /*head*/, int /*position*/, std::span<float> /*terms*/) const {}

  HeadPage layout{};
  int heads = 0, kv_heads = 0;
  ScoreRules rules{};
  std::vector<QueryToken> tokens;
};

// Attention over the cache. A long context is split among threads where there is too little other work.
// The segments and the order of their merging are the same either way, and so are the results.
class Attention {
 public:
  Attention(Target target, ThreadPool& pool);

  void attend(const AttentionJob& job);

 private:
  struct Range {
    int first, end;
  };
  // The queries that consecutive tokens of one segment put to one head of the cache.
  struct Block {
    int64_t first_token;
    int tokens, head;
    Range seen;  // by any of them
    int first_segment, segments;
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
    Buffer queries, views, scores, masks, expanded;
    Results results;
  };

  using SegmentPages = std::array<const std::byte*, kSegmentTokens / kPageTokens>;

  [[nodiscard]] Range seen_by(int64_t token) const;
  // Segments count from the block's first.
  [[nodiscard]] static Range seen_in(const Block& block, int segment);
  void cut_blocks();
  void attend_whole_blocks();
  void attend_by_segment();
  void gather_queries(const Block& block, Scratch& scratch) const;
  std::span<const std::byte*> find_pages(const Block& block, int head, int segment, SegmentPages& pages) const;
  std::span<const QueryView> view_segment(const Block& block, int segment, Scratch& scratch) const;
  void attend_to_segment(const Block& block, int segment, Scratch& scratch, Result result) const;
  void merge(const Block& block, Result earlier, Result later) const;
  void finish(const Block& block, Result result) const;

  void reserve(Results& results, size_t queries) const;
  [[nodiscard]] Result result_at(const Results& results, size_t query) const;
  [[nodiscard]] int query_count(const Block& block) const { return block.tokens * group_; }
  [[nodiscard]] int64_t token_of(const Block& block, int query) const { return block.first_token + query / group_; }
  [[nodiscard]] int head_of(const Block& block, int query) const { return block.head * group_ + query % group_; }

  const AttentionKernels& kernels_;
  ThreadPool& pool_;
  std::vector<Scratch> scratch_;  // for each thread
  Results results_;

  // Of the call in progress.
  const AttentionJob* job_ = nullptr;
  int group_ = 0;  // query heads for each head of the cache
  std::vector<Block> blocks_;
  std::vector<SegmentTask> tasks_;
};

}  // namespace quern::cpu
