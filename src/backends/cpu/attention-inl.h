// The rounding of keys, attention to one segment of the cache, and the merging of segments.
#if defined(QUERN_CPU_ATTENTION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QUERN_CPU_ATTENTION_INL_H
#undef QUERN_CPU_ATTENTION_INL_H
#else
#define QUERN_CPU_ATTENTION_INL_H
#endif

#include <algorithm>
#include <cmath>

#include "backends/cpu/attention_kernels.h"
#include "backends/cpu/elementwise-inl.h"
#include "backends/cpu/float_products-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quern::cpu::HWY_NAMESPACE {

// A key's rounding error is mostly in its few large elements, and later queries resemble those of its own token.
// So the small elements are moved to cancel what that error adds to such a query's score.
inline void steer_key(std::span<float> key, std::span<const float> queries) {
  const size_t size = key.size();
  Floats squares = hn::Zero(kFloats);
  for (size_t i = 0; i < size; i += kLanes) {
    const Floats elements = load_up_to(&key[i], size - i);
    squares = hn::MulAdd(elements, elements, squares);
  }
  const Floats rms = hn::Set(kFloats, std::sqrt(hn::ReduceSum(kFloats, squares) / static_cast<float>(size)));
  const auto for_each_vector = [&](const auto& visit) HWY_ATTR {
    for (size_t i = 0; i < size; i += kLanes) {
      Floats query = hn::Zero(kFloats);
      for (size_t head = i; head < queries.size(); head += size) {
        query = hn::Add(query, load_up_to(&queries[head], size - i));
      }
      const Floats elements = load_up_to(&key[i], size - i);
      visit(i, elements, query, hn::IfThenZeroElse(hn::Gt(hn::Abs(elements), rms), query));
    }
  };

  // This keeps the move within twice the error that it answers.
  const Floats damping = hn::Set(kFloats, 1.0F / 16);
  Floats error = hn::Zero(kFloats);
  Floats leverage = hn::Zero(kFloats);
  for_each_vector([&](size_t /*i*/, Floats elements, Floats query, Floats movable) HWY_ATTR {
    const Floats rounded = hn::PromoteTo(kFloats, hn::DemoteTo(kHalves, elements));
    error = hn::MulAdd(hn::Sub(rounded, elements), hn::Sub(query, movable), error);
    leverage = hn::MulAdd(hn::MulAdd(query, damping, movable), query, leverage);
  });
  const float step = hn::ReduceSum(kFloats, error) / hn::ReduceSum(kFloats, leverage);
  if (!std::isfinite(step)) return;
  for_each_vector([&](size_t i, Floats elements, Floats /*query*/, Floats movable) HWY_ATTR {
    store_up_to(hn::NegMulAdd(movable, hn::Set(kFloats, step), elements), &key[i], size - i);
  });
}

// Turns the first `visible` scores into weights relative to the highest, and the rest of `width` into zeros.
HWY_INLINE SoftmaxState weigh_scores(float* scores, int visible, int width) {
  std::fill(scores + visible, scores + width, -INFINITY);
  Floats highest = load_floats(scores);
  for (int i = kLanes; i < width; i += kLanes) highest = hn::Max(highest, load_floats(scores + i));
  highest = hn::MaxOfLanes(kFloats, highest);
  Floats total = hn::Zero(kFloats);
  for (int i = 0; i < width; i += kLanes) {
    const Floats weights = exp_of_negative(hn::Sub(load_floats(scores + i), highest));
    hn::StoreU(weights, kFloats, scores + i);
    total = hn::Add(total, weights);
  }
  return {hn::GetLane(highest), hn::ReduceSum(kFloats, total)};
}

// Shares `size` halves from `start` in each of the pages among the streams.
HWY_INLINE Lookahead look_at(std::span<const Half* const> pages, size_t start, size_t size) {
  Lookahead lookahead{};
  for (size_t stream = 0; stream < Lookahead::kStreams; ++stream) {
    const size_t offset = stream * pages.size() * size / Lookahead::kStreams;
    lookahead.streams[stream] = reinterpret_cast<const std::byte*>(pages[offset / size] + start + offset % size);
  }
  return lookahead;
}

inline void attend(const SegmentAttention& attention) {
  const HeadPage layout = attention.layout;
  const int queries = static_cast<int>(attention.visible.size());
  const int positions = attention.visible.back();
  const int width = round_up(positions, kMaxLanes);
  const int pages = static_cast<int>(attention.pages.size());
  const Strided<float> scores{attention.scores, kSegmentTokens};
  Lookahead values = look_at(attention.pages, layout.values_start(), layout.size() - layout.values_start());
  Lookahead next_keys = look_at(attention.next_pages, 0, layout.values_start());

  for (int query = 0; query < queries; ++query) std::fill_n(scores.row(query), width, 0.0F);
  for (int page = 0; page < pages; ++page) {
    const int start = page * kPageTokens;
    multiply_floats<Half>({.left = {attention.queries, layout.head_size},
                           .right = {attention.pages[page], kPageTokens},
                           .vector_stride = kLanes,
                           .sums = scores.from(0, start),
                           .rows = queries,
                           .depth = layout.head_size,
                           .vectors = std::min(width - start, kPageTokens) / int{kLanes},
                           .lookahead = &values});
  }
  for (int query = 0; query < queries; ++query) {
    attention.states[query] = weigh_scores(scores.row(query), attention.visible[query], width);
  }
  std::fill_n(attention.sums, queries * layout.value_stride(), 0.0F);
  for (int page = 0; page < pages; ++page) {
    const int start = page * kPageTokens;
    multiply_floats<Half>({.left = {attention.scores + start, kSegmentTokens},
                           .right = {attention.pages[page] + layout.values_start(), layout.value_stride()},
                           .vector_stride = kLanes,
                           .sums = {attention.sums, layout.value_stride()},
                           .rows = queries,
                           .depth = std::min(positions - start, kPageTokens),
                           .vectors = layout.value_stride() / int{kLanes},
                           .lookahead = &next_keys});
  }
}

inline void merge(std::span<float> sums, SoftmaxState& state, const float* later_sums, SoftmaxState later) {
  const float highest = std::max(state.highest, later.highest);
  const Floats earlier_share = exp_of_negative(hn::Set(kFloats, state.highest - highest));
  const Floats later_share = exp_of_negative(hn::Set(kFloats, later.highest - highest));
  state = {highest, state.total * hn::GetLane(earlier_share) + later.total * hn::GetLane(later_share)};
  for (size_t i = 0; i < sums.size(); i += kLanes) {
    const Floats earlier = hn::Mul(load_floats(&sums[i]), earlier_share);
    hn::StoreU(hn::MulAdd(load_floats(later_sums + i), later_share, earlier), kFloats, &sums[i]);
  }
}

}  // namespace quern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
