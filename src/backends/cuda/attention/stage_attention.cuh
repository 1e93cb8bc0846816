// An attention stage for one token of each of some sequences: head norms, RoPE, the cache update and attention.
// The decode kernel and the wide kernels both run this, to the same bits. How a context is split depends on its own
// length alone.
#pragma once

#include "backends/cuda/attention/heads.cuh"
#include "backends/cuda/attention/split_attention.cuh"

namespace quern::cuda {

// Up to here, one more round is quicker than merging splits.
constexpr int kLongestUnsplitContext = 3 * kRoundPositions;

QUERN_PORTABLE bool is_split(const TokenSlot& slot) { return slot.position >= kLongestUnsplitContext; }

QUERN_PORTABLE Splitting splitting_of(const TokenSlot& slot, int most_splits) {
  return is_split(slot) ? Splitting::of(slot.position + 1, most_splits) : Splitting{1, slot.position + 1};
}

inline int bundles_of(const Attention& attention) {
  return attention.kv_heads * divide_up(attention.heads / attention.kv_heads, kBundleRows);
}

inline int most_splits_of(const Attention& attention, int multiprocessors) {
  return std::max(1, multiprocessors / bundles_of(attention));
}

// One token's room for partial results, as [head][split].
inline int split_floats(const Attention& attention, int multiprocessors) {
  return most_splits_of(attention, multiprocessors) * attention.heads * partial_floats(attention.padded_head_size);
}

// The kernel is described by a Host, which has:
//   kTeams, kTakesOneSplit, Link: its warps, whether a block has one split at a time, and how it reads relays
//   attention(), group(), most_splits(), batch(), input(), output(), splits()
//   await_inputs(), sync(), note_inputs(), note_sums()
template <class Layout, class Host>
class StageAttention {
 public:
  static constexpr int kHeadSize = Layout::kHeadSize;
  using Scratch = SplitScratch<kHeadSize>;

  __device__ StageAttention(const Host& host, int token) : host_(host), token_(token) {}

  __device__ void attend(const TokenSlot& slot, int bundle, SplitRun splits, Scratch& scratch, int warp) const {
    const int group = uniform(host_.group()), kv_heads = uniform(host_.attention().kv_heads);
    const int kv_head = bundle % kv_heads, first_in_group = bundle / kv_heads * kBundleRows;
    const Job job{.stage = *this,
                  .attention = host_.attention(),
                  .slot = slot,
                  .kv_head = kv_head,
                  .first_head = kv_head * group + first_in_group,
                  .writes_cache = first_in_group == 0,

                  .splits = splits,
                  .rows = min(kBundleRows, group - first_in_group)};
    attend_to_splits<Layout, Host::kTeams>(job, scratch, warp);
  }

  // By one warp.
  __device__ void merge(int head, int splits) const {
    const int element = 4 * lane_index();
    send(head, element, partials_of(head).template merge<typename Host::Link, 16>(splits, element));
  }

 private:
  using Run = Layout::Run;
  static_assert(kHeadSize <= kPartialElements && sizeof(Run) <= sizeof(uint4));

  struct Job {
    const StageAttention& stage;
    const Attention& attention;
    TokenSlot slot;
    int kv_head, first_head;
    bool writes_cache;

    SplitRun splits;
    int rows;

    static constexpr bool kIsOneSplit = Host::kTakesOneSplit;
    __device__ ScoreRules rules() const { return rules_of(attention); }
    __device__ QueryRow row(int index) const {
      return rules().row(stage.token_, 0, first_head + index, slot.position, splits.end);
    }
    __device__ int page_at(int position) const {
      return stage.host_.batch().pages[slot.first_page + position / kPageTokens];
    }
    __device__ std::byte* keys(int page) const {
      return Layout::keys(attention.cache, attention.kv_heads, page, kv_head);
    }
    __device__ static bool is_stored(int /*lane*/, int /*fixed*/) { return true; }
    __device__ static Reuse reuse() { return kIsOneSplit ? Reuse::kNormal : Reuse::kNone; }

    __device__ void stage_queries(Scratch& scratch, int warp) const {
      constexpr int kWarps = Host::kTeams * kSplitMembers;
      // The last warps have the least of the cache to load.
#pragma unroll 1
      for (int index = kWarps - 1 - warp; index < rows + (splits.end > slot.position ? 2 : 0); index += kWarps) {
        stage_head(index, scratch);
        if (kWarps >= kBundleRows + 2) break;
      }
      Host::sync();
      stage.host_.note_inputs();
    }

    // The queries come first, and then the token's key and value.
    __device__ void stage_head(int index, Scratch& scratch) const {
      const HeadKind kind = index < rows ? HeadKind::kQuery : index == rows ? HeadKind::kKey : HeadKind::kValue;
      const int page = page_at(slot.position), token = stage.token_;
      Host::await_inputs();
      Head<Layout> head(attention, stage.host_.batch(), token, kind, index < rows ? first_head + index : kv_head);
      const Relay input = stage.host_.input();
      Host::Link::receive(input, [&](auto fresh) {
        head.load([&](int column) { return fresh(Relay::peek(input.at(token, column))); });
      });
      head.normalize_and_rotate();
      if (index < rows) return head.store(scratch.queries[index]);
      head.store(reinterpret_cast<Run*>(scratch.newest[index - rows]));
      if (writes_cache) head.store(keys(page) + Layout::offset_of(kind), slot.position);
    }

    // The new row is not in the cache in time. It also replaces the hidden rows after it, which may hold anything.
    template <class Step>
    __device__ void amend(Step& step, int first_slice, int first, const Scratch& scratch) const {
      if (first + kStepPositions <= slot.position) return;
      step.for_each(first_slice, [&](auto& run, HeadKind kind, RunPlace lane, RunPlace fixed) QUERN_INLINE {
        const Run* newest = reinterpret_cast<const Run*>(scratch.newest[kind == HeadKind::kValue]) + lane.run;
        if (fixed.position() >= slot.position - first - lane.position()) run = newest[fixed.run];
      });
    }

    __device__ void await_members() const {
      Host::sync();
      stage.host_.note_sums();
    }

    __device__ void finish(int split, int index, int element, const Partial (&parts)[kSplitMembers]) const {
      const PartialRows<kHeadSize> partials = stage.partials_of(first_head + index);
      const Partial total = partials.total_of(parts);
      if (splits.all.count == 1) return stage.send(first_head + index, element, total);
      partials.send_part(split, element, total);
    }
  };

  __device__ PartialRows<kHeadSize> partials_of(int head) const {
    const Relay all = host_.splits();
    return {{all.at(token_, head * host_.most_splits() * partial_floats(kHeadSize)), 0, all.tag, Relay::kTagMask}};
  }

  __device__ void send(int head, int element, const Partial& total) const {
    const Attention& attention = host_.attention();
    const float4 values = total.times(rules_of(attention).normalizer(head, total.highest, total.weight));
    if (element < attention.head_size) host_.output().send(token_, head * attention.head_size + element, values);
  }

  const Host& host_;
  const int token_;
};

}  // namespace quern::cuda
