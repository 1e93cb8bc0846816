// Norms, activations and copies.
#if defined(QUERN_CPU_ELEMENTWISE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QUERN_CPU_ELEMENTWISE_INL_H
#undef QUERN_CPU_ELEMENTWISE_INL_H
#else
#define QUERN_CPU_ELEMENTWISE_INL_H
#endif

#include <cmath>
#include <numbers>

#include "backends/cpu/vectors-inl.h"
#include "backends/plan.h"

HWY_BEFORE_NAMESPACE();
namespace quern::cpu::HWY_NAMESPACE {

// e^x for x <= 0, to about one unit in the last place, but 0 below `least`. By default those are the results that would
// soon turn subnormal, and slow. It can be as low as -87.3.
HWY_INLINE Floats exp_of_negative(Floats x, float least = -60) {
  // Adding this rounds to an integer, and leaves it in the low bits as a biased exponent.
  const Floats rounder = hn::Set(kFloats, 0x1.8p23F + 127);
  const Floats exponent = hn::MulAdd(x, hn::Set(kFloats, std::numbers::log2e_v<float>), rounder);
  const Floats whole = hn::Sub(exponent, rounder);
  constexpr float kLn2High = 0x1.62ep-1F;
  constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
  const Floats rest =
      hn::NegMulAdd(whole, hn::Set(kFloats, kLn2Low), hn::NegMulAdd(whole, hn::Set(kFloats, kLn2High), x));
  Floats series = hn::Set(kFloats, 1.0F / 720);
  for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = hn::MulAdd(series, rest, hn::Set(kFloats, term));
  }
  const Floats power = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kWords, exponent)));
  return hn::IfThenZeroElse(hn::Lt(x, hn::Set(kFloats, least)), hn::Mul(series, power));
}

HWY_INLINE Floats sigmoid(Floats x) {
  const Floats one = hn::Set(kFloats, 1);
  const Floats small = exp_of_negative(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::IfNegativeThenElse(x, small, one), hn::Add(one, small));
}

// Calls body(i, count) for each vector of a row. All but the last have a count of kLanes, which the compiler knows.
template <class Body>
HWY_INLINE HWY_FLATTEN void for_each_vector(size_t size, Body body) {
  size_t i = 0;
  for (; i + kLanes <= size; i += kLanes) body(i, kLanes);
  if (i < size) body(i, size - i);
}

HWY_INLINE Floats first_or(size_t count, Floats values, Floats rest) {
  return count >= kLanes ? values : hn::IfThenElse(hn::FirstN(kFloats, count), values, rest);
}

// Of a row, where add(sum, i, count) takes in one vector. It goes in stretches, so that roundings don't pile up.
template <class Add>
HWY_INLINE float sum_over(size_t size, Add add) {
  constexpr size_t kStretch = 1024;
  double total = 0;
  for (size_t start = 0; start < size; start += kStretch) {
    Floats sum = hn::Zero(kFloats);
    for_each_vector(std::min(size - start, kStretch),
                    [&](size_t i, size_t count) HWY_ATTR { sum = add(sum, start + i, count); });
    total += hn::ReduceSum(kFloats, sum);
  }
  return static_cast<float>(total);
}

inline void activate_into(Activation activation, std::span<const float> values, const float* factors, float* output) {
  // (1 + tanh(u)) / 2 is sigmoid(2u).
  constexpr float kLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  constexpr float kCubic = 0.044715F * kLinear;
  for_each_vector(values.size(), [&](size_t i, size_t count) HWY_ATTR {
    const Floats x = load_up_to(&values[i], count);
    const Floats argument =
        activation == Activation::kSilu
            ? x
            : hn::Mul(x, hn::MulAdd(hn::Mul(x, x), hn::Set(kFloats, kCubic), hn::Set(kFloats, kLinear)));
    const Floats result = hn::Mul(x, sigmoid(argument));
    store_up_to(factors != nullptr ? hn::Mul(result, load_up_to(factors + i, count)) : result, output + i, count);
  });
}

inline void activate(Activation activation, std::span<float> values, const float* factors) {
  activate_into(activation, values, factors, values.data());
}

inline void normalize(const Norm& norm, const float* input, float* output) {
  const size_t size = norm.gain.size();
  const auto average = [&](auto add) HWY_ATTR { return sum_over(size, add) / static_cast<float>(size); };
  Floats mean = hn::Zero(kFloats);
  if (norm.kind == NormKind::kLayer) {
    mean = hn::Set(kFloats, average([&](Floats sum, size_t i, size_t count)
                                        HWY_ATTR { return hn::Add(sum, load_up_to(input + i, count)); }));
  }
  const float variance = average([&](Floats sum, size_t i, size_t count) HWY_ATTR {
    const Floats centred = first_or(count, hn::Sub(load_up_to(input + i, count), mean), hn::Zero(kFloats));
    return hn::MulAdd(centred, centred, sum);
  });
  const Floats factor = hn::Set(kFloats, 1 / std::sqrt(variance + norm.epsilon));
  const float *gains = norm.gain.data(), *biases = norm.bias.empty() ? nullptr : norm.bias.data();
  for_each_vector(size, [&](size_t i, size_t count) HWY_ATTR {
    const Floats unit = hn::Mul(hn::Sub(load_up_to(input + i, count), mean), factor);
    const Floats bias = biases != nullptr ? load_up_to(biases + i, count) : hn::Zero(kFloats);
    store_up_to(hn::MulAdd(unit, load_up_to(gains + i, count), bias), output + i, count);
  });
}

// Fills whole vectors, so `halves` has room for a multiple of kMaxLanes.
inline void to_halves(std::span<const float> values, Half* halves) {
  for (size_t i = 0; i < values.size(); i += kLanes) {
    const auto rounded = hn::DemoteTo(kHalves, load_up_to(&values[i], values.size() - i));
    hn::StoreU(hn::BitCast(kHalfBits, rounded), kHalfBits, &halves[i].bits);
  }
}

}  // namespace quern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
