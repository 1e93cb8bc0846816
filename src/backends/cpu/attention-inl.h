// Attention to one segment of the cache, and the merging of segments.
#if defined(QUERN_CPU_ATTENTION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QUERN_CPU_ATTENTION_INL_H
#undef QUERN_CPU_ATTENTION_INL_H
#else
#define QUERN_CPU_ATTENTION_INL_H
#endif

#include <algorithm>
#include <cmath>

#include "backends/cpu/elementwise-inl.h"
#include "backends/cpu/float_products-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quern::cpu::HWY_NAMESPACE {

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

inline void attend(const SegmentAttention& attention) {
  const HeadPage layout = attention.layout;
  const int queries = static_cast<int>(attention.visible.size());
  const int positions = attention.visible.back();
  const int width = round_up(positions, kMaxLanes);
  const int pages = divide_up(positions, kPageTokens);
  const Strided<float> scores{attention.scores, kSegmentTokens};
  const auto values_of = [&](int page) { return attention.pages[page] + layout.values_start(); };

  for (int query = 0; query < queries; ++query) std::fill_n(scores.row(query), width, 0.0F);
  for (int page = 0; page < pages; ++page) {
    const int start = page * kPageTokens;
    multiply_floats<Half>({.left = {attention.queries, layout.head_size},
                           .right = {attention.pages[page], kPageTokens},
                           .vector_stride = kLanes,
                           .sums = scores.from(0, start),
                           .rows = queries,
                           .depth = layout.head_size,
                           .vectors = std::min(width - start, kPageTokens) / int{kLanes}});
  }
  for (int query = 0; query < queries; ++query) {
    attention.states[query] = weigh_scores(scores.row(query), attention.visible[query], width);
  }
  std::fill_n(attention.sums, queries * layout.value_stride(), 0.0F);
  for (int page = 0; page < pages; ++page) {
    const int start = page * kPageTokens;
    multiply_floats<Half>({.left = {attention.scores + start, kSegmentTokens},
                           .right = {values_of(page), layout.value_stride()},
                           .vector_stride = kLanes,
                           .sums = {attention.sums, layout.value_stride()},
                           .rows = queries,
                           .depth = std::min(positions - start, kPageTokens),
                           .vectors = layout.value_stride() / int{kLanes}});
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
