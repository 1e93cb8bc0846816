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

// cap * tanh(score / cap). Near 0 the quotient cancels, and the series takes over.
HWY_INLINE Floats capped(Floats scores, float cap) {
  const Floats one = hn::Set(kFloats, 1);
  const Floats x = hn::Div(scores, hn::Set(kFloats, cap));
  const Floats square = hn::Mul(x, x);
  const Floats terms = hn::MulAdd(square, hn::Set(kFloats, 2.0F / 15), hn::Set(kFloats, -1.0F / 3));
  const Floats small = exp_of_negative(hn::Mul(hn::Abs(x), hn::Set(kFloats, -2)));
  const Floats size = hn::Mul(hn::Div(hn::Sub(one, small), hn::Add(one, small)), hn::Set(kFloats, cap));
  return hn::IfThenElse(hn::Lt(square, hn::Set(kFloats, 0x1p-6F)), hn::MulAdd(hn::Mul(scores, square), terms, scores),
                        hn::CopySignToAbs(size, scores));
}

// Gives the scores in a query's sight their cap and terms. The others may hold anything, before and after.
HWY_INLINE void bias_scores(float* scores, const QueryView& view, float soft_cap) {
  const auto update = [&](const auto& updated) HWY_ATTR {
    for (int i = view.first / kLanes * kLanes; i < view.end; i += kLanes) {
      hn::StoreU(updated(load_floats(scores + i), i), kFloats, scores + i);
    }
  };
  if (soft_cap > 0) update([&](Floats values, int /*i*/) HWY_ATTR { return capped(values, soft_cap); });
  if (view.alibi_slope > 0) {
    update([&](Floats values, int i) HWY_ATTR {
      const Floats distance = hn::AbsDiff(hn::Iota(kFloats, i), hn::Set(kFloats, view.position));
      return hn::NegMulAdd(distance, hn::Set(kFloats, view.alibi_slope), values);
    });
  }
  if (view.mask != nullptr) {
    update([&](Floats values, int i) HWY_ATTR { return hn::Add(values, load_floats(view.mask + i)); });
  }
}

// Turns the scores in sight into weights relative to the highest, and the rest of `width` into zeros.
HWY_INLINE SoftmaxState weigh_scores(float* scores, const QueryView& view, int width) {
  std::fill(scores, scores + view.first, -INFINITY);
  std::fill(scores + view.end, scores + width, -INFINITY);
  Floats highest = hn::Set(kFloats, SoftmaxState().highest);
  for (int i = 0; i < width; i += kLanes) highest = hn::Max(highest, load_floats(scores + i));
  highest = hn::MaxOfLanes(kFloats, highest);
  Floats total = hn::Zero(kFloats);
  for (int i = 0; i < width; i += kLanes) {
    const Floats weights = exp_of_negative(hn::Sub(load_floats(scores + i), highest));
    hn::StoreU(weights, kFloats, scores + i);
    total = hn::Add(total, weights);
  }
  return {hn::GetLane(highest), hn::ReduceSum(kFloats, total)};
}

// Shares `size` bytes from `start` in each of the pages among the streams.
HWY_INLINE Lookahead look_at(std::span<const std::byte* const> pages, size_t start, size_t size) {
  Lookahead lookahead{};
  for (size_t stream = 0; stream < Lookahead::kStreams; ++stream) {
    const size_t offset = stream * pages.size() * size / Lookahead::kStreams;
    lookahead.streams[stream] = pages[offset / size] + start + offset % size;
  }
  return lookahead;
}

// A product with part of a page, whose first row is `first_row` of `matrix`.
struct PageProduct {
  FloatProduct<Half> product;  // all but where its right side is
  const std::byte* matrix;
  int first_row;
};

// A quantized matrix is expanded a few rows at a time. scales(first, column, i) gives those of a vector of row first +
// i.
template <class Scales>
HWY_INLINE void multiply_page(const SegmentAttention& attention, const PageProduct& page, const Scales& scales) {
  FloatProduct<Half> whole = page.product;
  const ptrdiff_t stride = whole.right.stride;
  if (attention.layout.type == CacheType::kF16) {
    whole.right.data = reinterpret_cast<const Half*>(page.matrix) + page.first_row * stride;
    return multiply_floats(whole);
  }
  const Strided<const int8_t> codes{reinterpret_cast<const int8_t*>(page.matrix), stride};
  const Strided<float> expanded{attention.expanded, stride};
  for (int done = 0; done < whole.depth; done += SegmentAttention::kExpandedRows) {
    const int depth = std::min(whole.depth - done, SegmentAttention::kExpandedRows);
    const int first = page.first_row + done;
    for (int column = 0; column < whole.vectors * kLanes; column += kLanes) {
      HWY_UNROLL(4)
      for (int i = 0; i < depth; ++i) {
        const auto levels = hn::LoadU(hn::Rebind<int8_t, Tag<float>>(), codes.row(first + i) + column);
        hn::StoreU(hn::Mul(hn::ConvertTo(kFloats, hn::PromoteTo(kInts, levels)), scales(first, column, i)), kFloats,
                   expanded.row(i) + column);
      }
      constexpr size_t kShare = SegmentAttention::kExpandedRows * kLanes / Lookahead::kStreams;
      for (const std::byte* stream : whole.lookahead->streams) prefetch<kShare>(stream + column / kLanes * kShare);
    }
    whole.lookahead->pass(depth * stride);
    const auto* near = reinterpret_cast<const std::byte*>(expanded.data);
    Lookahead nothing{{near, near, near, near}};
    multiply_floats<float>({.left = whole.left.from(0, done),
                            .right = {expanded.data, stride},
                            .vector_stride = kLanes,
                            .sums = whole.sums,
                            .rows = whole.rows,
                            .depth = depth,
                            .vectors = whole.vectors,
                            .lookahead = &nothing});
  }
}

inline void attend(const SegmentAttention& attention) {
  const HeadPage layout = attention.layout;
  const int queries = static_cast<int>(attention.views.size());
  const int width = round_up(attention.end, kMaxLanes);
  const int pages = static_cast<int>(attention.pages.size());
  const Strided<float> scores{attention.scores, kSegmentTokens};
  Lookahead values = look_at(attention.pages, layout.values_start(), layout.bytes() - layout.values_start());
  Lookahead next_keys = look_at(attention.next_pages, 0, layout.values_start());
  float scales[kMostScaledBlocks][kPageTokens];
  const auto read_scales = [&](const std::byte* start) HWY_ATTR {
    for (int block = 0; block < layout.scaled_blocks(); ++block) {
      const Half* halves = reinterpret_cast<const Half*>(start) + block * kPageTokens;
      for (int i = 0; i < kPageTokens; i += kLanes) hn::StoreU(load_floats(halves + i), kFloats, scales[block] + i);
    }
  };

  for (int query = 0; query < queries; ++query) std::fill_n(scores.row(query), width, 0.0F);
  for (int page = 0; page < pages; ++page) {
    const int start = page * kPageTokens;
    const FloatProduct<Half> product{.left = {attention.queries, layout.head_size},
                                     .right = {nullptr, kPageTokens},
                                     .vector_stride = kLanes,
                                     .sums = scores.from(0, start),
                                     .rows = queries,
                                     .depth = layout.head_size,
                                     .vectors = std::min(width - start, kPageTokens) / int{kLanes},
                                     .lookahead = &values};
    read_scales(attention.pages[page] + layout.key_scales_start());
    multiply_page(attention, {product, attention.pages[page], 0},
                  [&](size_t element, size_t position, size_t /*row*/)
                      HWY_ATTR { return load_floats(&scales[element / Q8_0::kBlockWeights][position]); });
  }
  for (int query = 0; query < queries; ++query) {
    bias_scores(scores.row(query), attention.views[query], attention.soft_cap);
    attention.states[query] = weigh_scores(scores.row(query), attention.views[query], width);
  }
  std::fill_n(attention.sums, queries * layout.value_stride(), 0.0F);
  for (int page = 0; page < pages; ++page) {
    const int start = page * kPageTokens, first = std::max(attention.first, start);
    const FloatProduct<Half> product{.left = {attention.scores + first, kSegmentTokens},
                                     .right = {nullptr, layout.value_stride()},
                                     .vector_stride = kLanes,
                                     .sums = {attention.sums, layout.value_stride()},
                                     .rows = queries,
                                     .depth = std::min(attention.end, start + kPageTokens) - first,
                                     .vectors = layout.value_stride() / int{kLanes},
                                     .lookahead = &next_keys};
    read_scales(attention.pages[page] + layout.value_scales_start());
    multiply_page(attention, {product, attention.pages[page] + layout.values_start(), first - start},
                  [&](size_t position, size_t element, size_t row)
                      HWY_ATTR { return hn::Set(kFloats, scales[element / Q8_0::kBlockWeights][position + row]); });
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
