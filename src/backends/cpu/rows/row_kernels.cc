#include "backends/cpu/rows/row_kernels.h"

#define HWY_TARGET_INCLUDE "backends/cpu/rows/row_kernels.cc"
#include <hwy/foreach_target.h>

#include <hwy/contrib/math/math-inl.h>

#include "backends/cpu/elementwise-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quern::cpu::HWY_NAMESPACE {
namespace {

HWY_INLINE Floats all(float value) { return hn::Set(kFloats, value); }

void compute(Arithmetic arithmetic, std::span<const float> a, const float* b, float factor, float* output) {
  const auto combine = [&](auto formula) HWY_ATTR {
    for_each_vector(a.size(), [&](size_t i, size_t count) HWY_ATTR {
      store_up_to(formula(load_up_to(&a[i], count), b != nullptr ? load_up_to(b + i, count) : all(factor)), output + i,
                  count);
    });
  };
  switch (arithmetic) {
    case Arithmetic::kAdd:
      return combine([](Floats x, Floats y) HWY_ATTR { return hn::Add(x, y); });
    case Arithmetic::kMultiply:
    case Arithmetic::kScale:
      return combine([](Floats x, Floats y) HWY_ATTR { return hn::Mul(x, y); });
    case Arithmetic::kDivide:
      return combine([](Floats x, Floats y) HWY_ATTR { return hn::Div(x, y); });
    case Arithmetic::kSilu:
    case Arithmetic::kGatedSilu:
      return activate_into(Activation::kSilu, a, b, output);
    case Arithmetic::kGelu:
    case Arithmetic::kGatedGelu:
      return activate_into(Activation::kGelu, a, b, output);
  }
}

void adjust_scores(const ScoresRow& given, std::span<const float> scores, float* output) {
  const ScoresRow row = given;
  const Floats hidden = hn::Neg(hn::Inf(kFloats));
  Floats highest = all(-std::numeric_limits<float>::max());  // so that a row of -infinity has weights of 0
  for_each_vector(scores.size(), [&](size_t i, size_t count) HWY_ATTR {
    Floats score = hn::Mul(load_up_to(&scores[i], count), all(row.scale));
    if (row.mask != nullptr) score = hn::Add(score, load_up_to(row.mask + i, count));
    if (row.slope != 0 || row.is_causal) {
      const Floats distance =
          hn::Sub(all(static_cast<float>(row.position - static_cast<int64_t>(i))), hn::Iota(kFloats, 0));
      score = hn::NegMulAdd(all(row.slope), hn::Abs(distance), score);
      if (row.is_causal) score = hn::IfNegativeThenElse(distance, hidden, score);
    }
    store_up_to(score, output + i, count);
    highest = hn::Max(highest, first_or(count, score, hidden));
  });
  if (!row.takes_softmax) return;

  highest = hn::MaxOfLanes(kFloats, highest);
  const float total = sum_over(scores.size(), [&](Floats sum, size_t i, size_t count) HWY_ATTR {
    const Floats weights = exp_of_negative(hn::Sub(load_up_to(output + i, count), highest), -87.3F);
    store_up_to(weights, output + i, count);
    return hn::Add(sum, first_or(count, weights, all(0)));
  });
  if (total != 0) compute(Arithmetic::kScale, {output, scores.size()}, nullptr, 1 / total, output);
}

// In float, the angle would lose a digit for each digit of the position.
void find_rotations(double position, const double* frequencies, float magnitude, const Rotations& rotations) {
  constexpr Tag<double> kDoubles;
  constexpr hn::Rebind<float, Tag<double>> kNarrow;
  constexpr double kTurn = 2 * std::numbers::pi;
  for (int64_t i = 0; i < rotations.pairs; i += hn::MaxLanes(kDoubles)) {
    const size_t count = rotations.pairs - i;
    const auto turns = hn::Mul(hn::LoadN(kDoubles, frequencies + i, count), hn::Set(kDoubles, position / kTurn));
    hn::Vec<Tag<double>> sines, cosines;
    hn::SinCos(kDoubles, hn::Mul(hn::Sub(turns, hn::Round(turns)), hn::Set(kDoubles, kTurn)), sines, cosines);
    const auto length = hn::Set(kDoubles, magnitude);
    hn::StoreN(hn::DemoteTo(kNarrow, hn::Mul(cosines, length)), kNarrow, rotations.cosines + i, count);
    hn::StoreN(hn::DemoteTo(kNarrow, hn::Mul(sines, length)), kNarrow, rotations.sines + i, count);
  }
}

void rotate(RopeLayout layout, const Rotations& rotations, const float* head, float* output) {
  const int64_t pairs = rotations.pairs;
  const float *cosines = rotations.cosines, *sines = rotations.sines;
  const bool is_adjacent = layout == RopeLayout::kAdjacent;
  for_each_vector(pairs, [&](size_t i, size_t count) HWY_ATTR {
    const size_t low = is_adjacent ? 2 * i : i, high = is_adjacent ? low + kLanes : i + pairs;
    const size_t low_count = is_adjacent ? std::min<size_t>(2 * count, kLanes) : count;
    const size_t high_count = 2 * count - low_count;
    const Floats a = load_up_to(head + low, low_count), b = load_up_to(head + high, high_count);
    const Floats x = is_adjacent ? hn::ConcatEven(kFloats, b, a) : a,
                 y = is_adjacent ? hn::ConcatOdd(kFloats, b, a) : b;
    const Floats cosine = load_up_to(cosines + i, count), sine = load_up_to(sines + i, count);
    const Floats first = hn::Sub(hn::Mul(x, cosine), hn::Mul(y, sine));
    const Floats second = hn::Add(hn::Mul(x, sine), hn::Mul(y, cosine));
    store_up_to(is_adjacent ? hn::InterleaveWholeLower(kFloats, first, second) : first, output + low, low_count);
    store_up_to(is_adjacent ? hn::InterleaveWholeUpper(kFloats, first, second) : second, output + high, high_count);
  });
}

// The same roundings as GroupScaling's.
void decode(const CodedWeights& given, std::span<float> weights) {
  constexpr hn::Rebind<uint8_t, Tag<float>> kCodes;
  const CodedWeights coded = given;
  for (size_t group = 0, i = 0; i < weights.size(); ++group) {
    for (const size_t end = i + coded.group_weights; i < end; i += kLanes) {
      auto levels = hn::LoadU(kCodes, coded.codes + i);
      if (coded.levels != nullptr)
        levels = hn::TableLookupBytes(hn::LoadU(hn::Full128<uint8_t>(), coded.levels), levels);
      const Ints centred = hn::Sub(hn::PromoteTo(kInts, levels), hn::Set(kInts, coded.code_bias));
      const Floats scaled = hn::Mul(all(coded.scales[group]), hn::ConvertTo(kFloats, centred));
      hn::StoreU(coded.offsets != nullptr ? hn::Add(scaled, all(coded.offsets[group])) : scaled, kFloats, &weights[i]);
    }
  }
}

// A value that at least k reach. Each lane of each of some segments has a highest, and this is the lowest of those.
float reached_by(std::span<const float> values, int64_t k) {
  const int64_t segments = (k + kLanes - 1) / kLanes, length = std::ssize(values) / kLanes / segments * kLanes;
  Floats lowest = hn::Inf(kFloats);
  for (int64_t start = 0, segment = 0; segment < segments; ++segment, start += length) {
    Floats highest = hn::Neg(hn::Inf(kFloats));
    for (int64_t i = start; i < start + length; i += kLanes) {
      const Floats value = load_floats(&values[i]);
      highest = hn::IfThenElse(hn::Gt(value, highest), value, highest);
    }
    lowest = hn::Min(lowest, highest);
  }
  return k == 1 ? hn::ReduceMax(kFloats, lowest) : hn::ReduceMin(kFloats, lowest);
}

int64_t find_candidates(std::span<const float> values, int64_t first_index, int64_t k, RankKey floor, RankKey* keys) {
  const Floats least = all(reached_by(values, k));
  // The floor is from earlier in the row, so it wins ties. Comparisons with NaN fail, and so let values through.
  const Floats beaten = all(value_of_rank(floor >> 32));
  int64_t found = 0;
  for_each_vector(values.size(), [&](size_t i, size_t count) HWY_ATTR {
    const Floats value = load_up_to(&values[i], count);
    const auto is_out = hn::Or(hn::Lt(value, least), hn::Le(value, beaten));
    uint64_t lanes = hn::BitsFromMask(kFloats, hn::Not(is_out)) & ((uint64_t{1} << count) - 1);
    for (; lanes != 0; lanes &= lanes - 1) {
      const size_t place = i + hwy::Num0BitsBelowLS1Bit_Nonzero64(lanes);
      keys[found++] = key_of(rank_of(values[place]), first_index + place);
    }
  });
  return found;
}

}  // namespace

constexpr RowKernels kRowKernels{.normalize = normalize,
                                 .activate = activate,
                                 .compute = compute,
                                 .adjust_scores = adjust_scores,
                                 .find_rotations = find_rotations,
                                 .rotate = rotate,
                                 .decode = decode,
                                 .find_candidates = find_candidates};

}  // namespace quern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace quern::cpu {

const RowKernels& row_kernels_for(Target target) { return QUERN_FOR_TARGET(target, kRowKernels); }

}  // namespace quern::cpu
#endif
