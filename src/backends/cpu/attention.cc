#include "backends/cpu/attention.h"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "backends/alibi.h"

namespace quern::cpu {

Attention::Attention(Target target, ThreadPool& pool)
    : kernels_(attention_kernels_for(target)), pool_(pool), scratch_(pool.threads()) {}

void Attention::attend(const AttentionJob& job) {
  job_ = &job;
  group_ = job.heads / job.kv_heads;
  cut_blocks();
  if (std::ssize(blocks_) >= pool_.tasks_to_balance()) {
    attend_whole_blocks();
  } else {
    attend_by_segment();
  }
}

Attention::Range Attention::seen_by(int64_t token) const {
  const auto [sequence, position, length] = job_->tokens[token];
  const int end = job_->rules.causal ? std::min(position + 1, length) : length;
  return {job_->rules.window > 0 ? std::clamp(position - job_->rules.window + 1, 0, end) : 0, end};
}

Attention::Range Attention::seen_in(const Block& block, int segment) {
  const int start = (block.first_segment + segment) * kSegmentTokens;
  return {std::max(block.seen.first, start), start + std::min(block.seen.end - start, kSegmentTokens)};
}

void Attention::cut_blocks() {
  // Enough to use each key many times, and few enough that their scores stay in the cache.
  constexpr int kBlockQueries = 24;
  const std::vector<QueryToken>& tokens = job_->tokens;
  blocks_.clear();
  for (int head = 0; head < job_->kv_heads; ++head) {
    for (int64_t first = 0, end = 1; first < std::ssize(tokens); first = end++) {
      while (end < std::ssize(tokens) && (end - first + 1) * group_ <= kBlockQueries &&
             tokens[end].sequence == tokens[first].sequence && tokens[end].position % kSegmentTokens != 0) {
        ++end;
      }
      const Range seen{seen_by(first).first, seen_by(end - 1).end};
      const int first_segment = seen.first / kSegmentTokens;
      const int segments = std::max(seen.first, seen.end - 1) / kSegmentTokens - first_segment + 1;
      blocks_.push_back({first, static_cast<int>(end - first), head, seen, first_segment, segments});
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
  const size_t size = job_->layout.head_size;
  const std::span scaled(scratch.queries.reserve<float>(query_count(block) * size), query_count(block) * size);
  for (int query = 0; query < query_count(block); ++query) {
    job_->read_query(token_of(block, query), head_of(block, query), scaled.subspan(query * size, size));
  }
  std::ranges::transform(scaled, scaled.begin(),
                         [scale = job_->rules.scale](float element) { return element * scale; });
}

std::span<const std::byte*> Attention::find_pages(const Block& block, int head, int segment,
                                                  SegmentPages& pages) const {
  const Range seen = seen_in(block, segment);
  size_t count = 0;
  for (int page = seen.first / kPageTokens; page <= (seen.end - 1) / kPageTokens; ++page) {
    pages[count++] = job_->page(block.first_token, head, page * kPageTokens);
  }
  return std::span(pages).first(count);
}

std::span<const QueryView> Attention::view_segment(const Block& block, int segment, Scratch& scratch) const {
  const ScoreRules& rules = job_->rules;
  const Range bounds = seen_in(block, segment);
  const int start = bounds.first / kPageTokens * kPageTokens;
  const std::span views(scratch.views.reserve<QueryView>(query_count(block)), query_count(block));
  auto* masks = scratch.masks.reserve<float>(rules.has_mask ? views.size() * kSegmentTokens : 0);
  for (int query = 0; query < query_count(block); ++query) {
    const int64_t token = token_of(block, query);
    const Range seen = seen_by(token);
    const auto place = [&](int position) { return std::clamp(position, bounds.first, bounds.end) - start; };
    QueryView& view = views[query];
    view = {place(seen.first), place(seen.end), static_cast<float>(job_->tokens[token].position - start),
            alibi_slope(rules.alibi_max_bias, head_of(block, query), job_->heads)};
    if (!rules.has_mask) continue;
    float* terms = masks + query * kSegmentTokens;
    job_->read_mask(token, head_of(block, query), start + view.first, {terms + view.first, terms + view.end});
    view.mask = terms;
  }
  return views;
}

void Attention::attend_to_segment(const Block& block, int segment, Scratch& scratch, Result result) const {
  const HeadPage layout = job_->layout;
  const Range seen = seen_in(block, segment);
  if (seen.first == seen.end) {
    std::fill_n(result.sums, query_count(block) * layout.value_stride(), 0.0F);
    std::fill_n(result.states, query_count(block), SoftmaxState());
    return;
  }
  const int start = seen.first / kPageTokens * kPageTokens;
  const bool is_last = segment + 1 == block.segments;
  const int next_head = is_last ? (block.head + 1) % job_->kv_heads : block.head;
  const size_t expanded = SegmentAttention::kExpandedRows * std::max(layout.value_stride(), kPageTokens);
  SegmentPages pages, next_pages;
  kernels_.attend({.layout = layout,
                   .pages = find_pages(block, block.head, segment, pages),
                   .next_pages = find_pages(block, next_head, is_last ? 0 : segment + 1, next_pages),
                   .first = seen.first - start,
                   .end = seen.end - start,
                   .queries = scratch.queries.data<float>(),
                   .views = view_segment(block, segment, scratch),
                   .soft_cap = job_->rules.soft_cap,
                   .scores = scratch.scores.reserve<float>(query_count(block) * kSegmentTokens),
                   .expanded = scratch.expanded.reserve<float>(expanded),
                   .sums = result.sums,
                   .states = result.states});
}

void Attention::merge(const Block& block, Result earlier, Result later) const {
  const size_t stride = job_->layout.value_stride();
  for (int query = 0; query < query_count(block); ++query) {
    kernels_.merge({earlier.sums + query * stride, stride}, earlier.states[query], later.sums + query * stride,
                   later.states[query]);
  }
}

void Attention::finish(const Block& block, Result result) const {
  for (int query = 0; query < query_count(block); ++query) {
    const std::span sums(result.sums + query * job_->layout.value_stride(), job_->layout.head_size);
    const auto [highest, total] = result.states[query];
    const std::span<const float> sinks = job_->rules.sinks;
    const float sunk = sinks.empty() ? 0 : std::exp(sinks[head_of(block, query)] - highest);
    std::ranges::transform(sums, sums.begin(),
                           [share = total == 0 ? 0 : 1 / (total + sunk)](float sum) { return sum * share; });
    job_->write_result(token_of(block, query), head_of(block, query), sums);
  }
}

void Attention::reserve(Results& results, size_t queries) const {
  results.sums.reserve<float>(queries * job_->layout.value_stride());
  results.states.reserve<SoftmaxState>(queries);
}

Attention::Result Attention::result_at(const Results& results, size_t query) const {
  return {results.sums.data<float>() + query * job_->layout.value_stride(),
          results.states.data<SoftmaxState>() + query};
}

}  // namespace quern::cpu
