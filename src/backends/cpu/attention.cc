#include "backends/cpu/attention.h"

#include <algorithm>
#include <atomic>

namespace quern::cpu {

Attention::Attention(const KvCache& cache, Target target, ThreadPool& pool)
    : cache_(cache), kernels_(attention_kernels_for(target)), pool_(pool), scratch_(pool.threads()) {}

void Attention::attend(const AttentionStep& step, std::span<const TokenPlace> tokens, Rows queries) {
  step_ = &step;
  tokens_ = tokens;
  queries_ = queries;
  layout_ = {step.head_size};
  group_ = step.heads / step.kv_heads;
  cut_blocks();
  if (std::ssize(blocks_) >= pool_.tasks_to_balance()) {
    attend_whole_blocks();
  } else {
    attend_by_segment();
  }
}

void Attention::cut_blocks() {
  // Enough to use each key many times, and few enough that their scores stay in the cache.
  constexpr int kBlockQueries = 24;
  const int count = static_cast<int>(tokens_.size());
  blocks_.clear();
  for (int head = 0; head < step_->kv_heads; ++head) {
    for (int first = 0, end = 1; first < count; first = end++) {
      while (end < count && (end - first + 1) * group_ <= kBlockQueries &&
             tokens_[end].sequence == tokens_[first].sequence && tokens_[end].position % kSegmentTokens != 0) {
        ++end;
      }
      blocks_.push_back({first, end - first, head, tokens_[first].position / kSegmentTokens + 1});
    }
  }
}

void Attention::attend_whole_blocks() {
  pool_.for_each(std::ssize(blocks_), [&](int64_t index, int thread) {
    const Block& block = blocks_[index];
    Scratch& scratch = scratch_[thread];
    reserve(scratch.results, 2 * query_count(block));
    const Result merged = result_at(scratch.results, 0);
    const Result latest = result_at(scratch.results, query_count(block));
    gather_queries(block, scratch);
    attend_to_segment(block, 0, scratch, merged);
    for (int segment = 1; segment < block.segments; ++segment) {
      attend_to_segment(block, segment, scratch, latest);
      merge(block, merged, latest);
    }
    finish(block, merged);
  });
}

void Attention::attend_by_segment() {
  tasks_.clear();
  size_t results = 0;
  for (int index = 0; index < std::ssize(blocks_); ++index) {
    Block& block = blocks_[index];
    block.unfinished_segments = block.segments;
    block.first_result = results;
    results += static_cast<size_t>(block.segments) * query_count(block);
    for (int segment = 0; segment < block.segments; ++segment) tasks_.push_back({index, segment});
  }
  reserve(results_, results);

  pool_.for_each(std::ssize(tasks_), [&](int64_t index, int thread) {
    Block& block = blocks_[tasks_[index].block];
    const auto result_of = [&](size_t segment) {
      return result_at(results_, block.first_result + segment * query_count(block));
    };
    gather_queries(block, scratch_[thread]);
    attend_to_segment(block, tasks_[index].segment, scratch_[thread], result_of(tasks_[index].segment));
    // Whichever thread ends a block's last segment merges them all, which saves a barrier.
    if (--std::atomic_ref(block.unfinished_segments) > 0) return;
    for (int segment = 1; segment < block.segments; ++segment) merge(block, result_of(0), result_of(segment));
    finish(block, result_of(0));
  });
}

void Attention::gather_queries(const Block& block, Scratch& scratch) const {
  auto* scaled = scratch.queries.reserve<float>(query_count(block) * layout_.head_size);
  for (int query = 0; query < query_count(block); ++query) {
    const float* source = query_of(block, query);
    scaled = std::transform(source, source + layout_.head_size, scaled,
                            [scale = step_->score_scale](float element) { return element * scale; });
  }
}

std::span<const Half*> Attention::find_pages(const Block& block, int head, int segment, SegmentPages& pages) const {
  const TokenPlace last = tokens_[block.first_token + block.tokens - 1];
  size_t count = 0;
  for (int position = segment * kSegmentTokens; position <= last.position && count < pages.size();
       position += kPageTokens) {
    pages[count++] = cache_.page(*step_, head, {last.sequence, position});
  }
  return std::span(pages).first(count);
}

void Attention::attend_to_segment(const Block& block, int segment, Scratch& scratch, Result result) const {
  const int start = segment * kSegmentTokens;
  const TokenPlace first = tokens_[block.first_token];
  const std::span visible(scratch.visible.reserve<int>(query_count(block)), query_count(block));
  for (int query = 0; query < query_count(block); ++query) {
    visible[query] = std::min(first.position + query / group_ + 1 - start, kSegmentTokens);
  }
  const bool is_last = segment + 1 == block.segments;
  const int next_head = is_last ? (block.head + 1) % step_->kv_heads : block.head;
  SegmentPages pages, next_pages;
  kernels_.attend({.layout = layout_,
                   .pages = find_pages(block, block.head, segment, pages),
                   .next_pages = find_pages(block, next_head, is_last ? 0 : segment + 1, next_pages),
                   .queries = scratch.queries.data<float>(),
                   .visible = visible,
                   .scores = scratch.scores.reserve<float>(visible.size() * kSegmentTokens),
                   .sums = result.sums,
                   .states = result.states});
}

void Attention::merge(const Block& block, Result earlier, Result later) const {
  const size_t stride = layout_.value_stride();
  for (int query = 0; query < query_count(block); ++query) {
    kernels_.merge({earlier.sums + query * stride, stride}, earlier.states[query], later.sums + query * stride,
                   later.states[query]);
  }
}

void Attention::finish(const Block& block, Result result) const {
  for (int query = 0; query < query_count(block); ++query) {
    const float* sums = result.sums + query * layout_.value_stride();
    std::transform(sums, sums + layout_.head_size, query_of(block, query),
                   [share = 1 / result.states[query].total](float sum) { return sum * share; });
  }
}

void Attention::reserve(Results& results, size_t queries) const {
  results.sums.reserve<float>(queries * layout_.value_stride());
  results.states.reserve<SoftmaxState>(queries);
}

Attention::Result Attention::result_at(const Results& results, size_t query) const {
  return {results.sums.data<float>() + query * layout_.value_stride(), results.states.data<SoftmaxState>() + query};
}

float* Attention::query_of(const Block& block, int query) const {
  return queries_[block.first_token + query / group_] + (block.head * group_ + query % group_) * layout_.head_size;
}

}  // namespace quern::cpu
