// A draw (draw.h) by several blocks, each of which takes a part of the row. From the parts' highest logits, they bound
// the cut-offs of top-k and top-p, and list what lies above. The last block to finish finds the exact cut-offs in that
// list, by narrowing a histogram. The token doesn't depend on the number of parts.
#pragma once

#include <cfloat>

#include "backends/cuda/sampling/draw_block.cuh"

namespace quern::cuda {

// Some runs of four logits: the listed ones, or else tiles `part`, `part + parts` and so on of the row.
struct LogitRuns {
  const float* row;
  int vocabulary;
  int part, parts;
  const Token* list;
  int count;

  __device__ static LogitRuns of_part(const float* row, int vocabulary, int part, int parts) {
    const int tiles = max(0, divide_up(divide_up(vocabulary, kTileRows) - part, parts));
    return {row, vocabulary, part, parts, nullptr, tiles * (kTileRows / 4)};
  }

  // Calls visit(logits, first token) for a thread's share. Logits past the vocabulary are -infinity.
  template <class Visit>
  __device__ __forceinline__ void for_each_run(Visit visit) const {
    const auto first_of = [&](int i) {
      return list != nullptr ? list[i] : (i / 4 * parts + part) * kTileRows + i % 4 * 4;
    };
    Token first = 0;
    float4 next{};
    const auto fetch = [&](int i) {
      if (i < count) first = first_of(i), next = *reinterpret_cast<const float4*>(row + first);
    };
    fetch(thread_index());
#pragma unroll 1
    for (int i = thread_index(); i < count; i += kDrawThreads) {
      const auto within = [&](int place, float logit) { return first + place < vocabulary ? logit : -INFINITY; };
      const float4 logits{within(0, next.x), within(1, next.y), within(2, next.z), within(3, next.w)};
      const Token own = first;
      fetch(i + kDrawThreads);
      visit(logits, own);
    }
  }

  // Calls visit(logit, token) for those of this rank or more.
  template <class Visit>
  __device__ __forceinline__ void for_each_from(uint32_t rank, Visit visit) const {
    const float lowest = value_of_rank(rank);
    for_each_run([&](float4 logits, Token first) {
#pragma unroll 1
      for (int i = 0; i < 4; ++i, logits = {logits.y, logits.z, logits.w, logits.x}) {
        if (logits.x >= lowest) visit(logits.x, first + i);
      }
    });
  }
};

// Every part's survey() must have ended before any part's choose() starts.
class SharedDraw {
 public:
  __device__ SharedDraw(const DrawArguments& arguments, const DrawTask& task, int part, int parts, DrawBlock& block)
      : arguments_(arguments),
        task_(task),
        sampling_(task.sampling),
        state_(arguments.states[task.row]),
        block_(block),
        row_(arguments.logits + static_cast<size_t>(task.row) * arguments.stride),
        own_(LogitRuns::of_part(row_, arguments.vocabulary, part, parts)),
        cuts_top_k_(sampling_.temperature != 0 && sampling_.top_k > 0 && sampling_.top_k < arguments.vocabulary),
        share_of_k_(cuts_top_k_ ? divide_up(sampling_.top_k, parts) : 1) {}

  // Notes the part's highest logit, and one that `share_of_k_` of its logits reach.
  __device__ __forceinline__ void survey() const {
    for (int i = thread_index(); i < task_.seen_count; i += kDrawThreads) {
      const auto [token, count] = arguments_.seen[task_.first_seen + i];
      if (token / kTileRows % own_.parts == own_.part) row_[token] = penalized(row_[token], count, sampling_);
    }
    DrawBlock::sync();
    uint32_t top = 0;
    own_.for_each_run([&](float4 logits, Token) {
      top = max(max(top, max(rank_of(logits.x), rank_of(logits.y))), max(rank_of(logits.z), rank_of(logits.w)));
    });
    const uint32_t of_lane = block_.highest_of_lane(top);
    top = __reduce_max_sync(kAllLanes, of_lane);
    const uint32_t reached = share_of_k_ == 1 ? top : block_.nth_highest(of_lane, kWarpSize, share_of_k_);
    if (thread_index() == 0) state_.tops[own_.part] = {top, reached};
  }

  __device__ __forceinline__ void choose() {
    const uint2 tops = thread_index() < own_.parts ? state_.tops[thread_index()] : uint2{};
    top_ = block_.highest(tops.x);
    highest_ = value_of_rank(top_);
    if (!isfinite(highest_)) return own_.part == 0 ? answer(kNoToken) : void();

    uint32_t kept = sampling_.temperature == 0 ? top_ : rank_of(-FLT_MAX);
    if (cuts_top_k_) kept = max(kept, block_.nth_highest(tops.y, own_.parts, divide_up(sampling_.top_k, share_of_k_)));
    uint32_t floor = max(kept, rank_of(min_p_floor(highest_, sampling_)));
    const bool cuts_top_p = sampling_.top_p < 1 && floor < top_;
    // What min-p drops still counts toward the mass that top-p takes its share of.
    if (cuts_top_p && !cuts_top_k_) {
      const uint64_t mass = mass_of(own_, kept);
      if (thread_index() == 0) atomicAdd(&state_.mass, mass);
      // All lower logits together weigh less than top-p must drop.
      floor = max(floor, rank_of(highest_ + logf((1 - sampling_.top_p) / 2 / arguments_.vocabulary)));
    }
    const uint32_t listed = cuts_top_k_ && cuts_top_p ? kept : floor;
    if (cuts_top_k_ || cuts_top_p) list_from(listed);
    const RankKey own_best = best_of(own_, floor);
    if (!is_last_to_bring(own_best)) return;

    RankKey best = state_.best;
    if (cuts_top_k_ || cuts_top_p) {
      const LogitRuns all = listed_runs();
      if (cuts_top_k_) kept = cut_off(all, listed, sampling_.top_k, [](float) { return uint64_t{1}; });
      floor = max(floor, kept);
      if (cuts_top_p) {
        const uint64_t target = top_p_mass(cuts_top_k_ ? mass_of(all, kept) : state_.mass, sampling_);
        floor = cut_off(all, floor, target, [&](float logit) { return relative_mass(logit, highest_); });
      }
      if (rank_of(row_[index_of(best)]) < floor) best = best_of(all, floor);
    }
    answer(index_of(best));
    DrawBlock::sync();
    if (thread_index() == 0) state_.mass = state_.best = 0, state_.finished_parts = state_.listed = 0;
  }

 private:
  __device__ void answer(Token token) const {
    if (thread_index() == 0) arguments_.answers[task_.answer] = arguments_.drawn[task_.answer] = token;
  }

  __device__ __forceinline__ uint64_t mass_of(const LogitRuns& runs, uint32_t from) const {
    uint64_t mass = 0;
    runs.for_each_from(from, [&](float logit, Token) { mass += relative_mass(logit, highest_); });
    return block_.sum(mass);
  }

  __device__ __forceinline__ RankKey best_of(const LogitRuns& runs, uint32_t from) const {
    RankKey best = 0;
    runs.for_each_from(from, [&](float logit, Token token) {
      const float score =
          sampling_.temperature == 0 ? 0 : draw_score(logit, highest_, token, task_.position, sampling_);
      best = max(best, key_of(rank_of(score), token));
    });
    return block_.highest(best);
  }

  __device__ __forceinline__ void list_from(uint32_t rank) const {
    own_.for_each_run([&](float4 logits, Token first) {
      if (fmaxf(fmaxf(logits.x, logits.y), fmaxf(logits.z, logits.w)) < value_of_rank(rank)) return;
      if (const uint32_t place = atomicAdd(&state_.listed, 1); place < DrawState::kMaxListed)
        state_.list[place] = first;
    });
  }

  // If they are too many, it is the whole row.
  __device__ LogitRuns listed_runs() const {
    LogitRuns runs = LogitRuns::of_part(row_, arguments_.vocabulary, 0, 1);
    if (state_.listed <= DrawState::kMaxListed) runs.list = state_.list, runs.count = static_cast<int>(state_.listed);
    return runs;
  }

  // The block has synchronized since its other writes.
  __device__ bool is_last_to_bring(RankKey best) const {
    bool is_last = false;
    if (thread_index() == 0) {
      if (best != 0) atomicMax(&state_.best, best);
      is_last = count_in(state_.finished_parts) + 1 == own_.parts;
    }
    return block_.highest(is_last ? 1 : 0) != 0;
  }

  // The rank, from `low` on, that keeps the fewest logits whose weights reach `target`.
  template <class Weight>
  __device__ __forceinline__ uint32_t cut_off(const LogitRuns& runs, uint32_t low, uint64_t target,
                                              Weight weight) const {
    for (uint32_t high = top_; low < high;) {
      const int shift = max(0, 32 - __clz(high - low) - kDrawThreadBits);
      const Crossing crossing = block_.find_crossing(target, [&](auto add) {
        runs.for_each_from(low, [&](float logit, Token) {
          if (rank_of(logit) <= high) add((high - rank_of(logit)) >> shift, weight(logit));
        });
      });
      if (crossing.bin == kDrawThreads) break;
      high -= crossing.bin << shift;
      low = high - min(high - low, (1U << shift) - 1);
      target -= crossing.before;
      // All of the bin is needed if even its lightest logit can't be spared.
      if (crossing.within - target < weight(value_of_rank(low))) break;
    }
    return low;
  }

  const DrawArguments& arguments_;
  const DrawTask& task_;
  const Sampling& sampling_;
  DrawState& state_;
  DrawBlock& block_;
  float* const row_;
  const LogitRuns own_;
  const bool cuts_top_k_;
  const int share_of_k_;
  uint32_t top_ = 0;  // the rank of the row's highest logit
  float highest_ = 0;
};

}  // namespace quern::cuda
