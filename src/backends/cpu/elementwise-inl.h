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

// e^x for x <= 0, to about one unit in the last place. Results that would soon turn subnormal, and slow, are 0.
HWY_INLINE Floats exp_of_negative(Floats x) {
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
  return hn::IfThenZeroElse(hn::Lt(x, hn::Set(kFloats, -60)), hn::Mul(series, power));
}

HWY_INLINE Floats sigmoid(Floats x) {
  const Floats one = hn::Set(kFloats, 1);
  const Floats small = exp_of_negative(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::IfNegativeThenElse(x, small, one), hn::Add(one, small));
}

inline void activate(Activation activation, std::span<float> values, const float* factors) {
  // (1 + tanh(u)) / 2 is sigmoid(2u).
  constexpr float kLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  constexpr float kCubic = 0.044715F * kLinear;
  for (size_t i = 0; i < values.size(); i += kLanes) {
    const Floats x = load_floats(&values[i]);
    const Floats argument =
        activation == Activation::kSilu
            ? x
            : hn::Mul(x, hn::MulAdd(hn::Mul(x, x), hn::Set(kFloats, kCubic), hn::Set(kFloats, kLinear)));
    const Floats result = hn::Mul(x, sigmoid(argument));
    hn::StoreU(factors != nullptr ? hn::Mul(result, load_floats(factors + i)) : result, kFloats, &values[i]);
  }
}

inline void normalize(const Norm& norm, const float* input, float* output) {
  const size_t size = norm.gain.size();
  Floats mean = hn::Zero(kFloats);
  if (norm.kind == NormKind::kLayer) {
    for (size_t i = 0; i < size; i += kLanes) mean = hn::Add(mean, load_up_to(input + i, size - i));
    mean = hn::Set(kFloats, hn::ReduceSum(kFloats, mean) / static_cast<float>(size));
  }
  Floats squares = hn::Zero(kFloats);
  for (size_t i = 0; i < size; i += kLanes) {
    Floats centred = hn::Sub(load_up_to(input + i, size - i), mean);
    if (size - i < kLanes) centred = hn::IfThenElseZero(hn::FirstN(kFloats, size - i), centred);
    squares = hn::MulAdd(centred, centred, squares);
  }
  const float variance = hn::ReduceSum(kFloats, squares) / static_cast<float>(size);
  const Floats factor = hn::Set(kFloats, 1 / std::sqrt(variance + norm.epsilon));
  for (size_t i = 0; i < size; i += kLanes) {
    const Floats unit = hn::Mul(hn::Sub(load_up_to(input + i, size - i), mean), factor);
    const Floats bias = norm.bias.empty() ? hn::Zero(kFloats) : load_up_to(&norm.bias[i], size - i);
    store_up_to(hn::MulAdd(unit, load_up_to(&norm.gain[i], size - i), bias), output + i, size - i);
  }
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
