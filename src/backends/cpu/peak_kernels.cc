#include "backends/cpu/peak_kernels.h"

#define HWY_TARGET_INCLUDE "backends/cpu/peak_kernels.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quern::cpu::HWY_NAMESPACE {
namespace {

// Independent sums, enough to hide the latency of each.
constexpr int kChains = 12;
constexpr int64_t kSteps = 100'000;

// One core reads several distant streams faster than one.
void read(const std::byte* from, size_t bytes) {
  constexpr size_t kStreams = 8, kLine = 64, kAhead = 1024;
  const size_t length = bytes / kStreams;
  Words bits = hn::Zero(kWords);
  for (size_t line = 0; line < length; line += kLine) {
    for (size_t stream = 0; stream < kStreams; ++stream) {
      const std::byte* start = from + stream * length + line;
      hwy::Prefetch(start + kAhead);
      for (size_t i = 0; i < kLine; i += kVectorBytes) bits = hn::Or(bits, load_words(start + i));
    }
  }
  hwy::PreventElision(hn::ReduceSum(kWords, bits));
}

// Each sum is an operand of its own next product, so that the compiler can't do any of them once for all.
template <class SumTag, class Step>
HWY_INLINE int64_t repeat(SumTag tag, int products_per_lane, Step step) {
  hn::Vec<SumTag> sums[kChains];
  for (int i = 0; i < kChains; ++i) sums[i] = in_register(hn::Iota(tag, i));
  for (int64_t done = 0; done < kSteps; ++done) {
    HWY_UNROLL(12)
    for (int i = 0; i < kChains; ++i) sums[i] = in_register(step(sums[i]));
  }
  for (const auto& sum : sums) hwy::PreventElision(hn::GetLane(sum));
  return kSteps * kChains * kLanes * products_per_lane * 2;
}

int64_t multiply_floats() {
  const Floats half = hn::Set(kFloats, 0.5F);
  return repeat(kFloats, 1, [&](Floats sum) HWY_ATTR { return hn::MulAdd(sum, half, half); });
}

int64_t multiply_bytes() {
  const auto inputs = in_register(hn::Iota(Tag<int8_t>(), 1));
  return repeat(kInts, 4, [&](Ints sum) HWY_ATTR {
    if constexpr (!HWY_ARCH_X86) {
      return hn::SumOfMulQuadAccumulate(kInts, hn::BitCast(Tag<int8_t>(), sum), inputs, sum);
    } else if constexpr (HWY_TARGET == HWY_AVX3_DL) {
      return hn::SumOfMulQuadAccumulate(kInts, hn::BitCast(Tag<uint8_t>(), sum), inputs, sum);
    } else {  // without VNNI, the quickest sums are of 16 bits
      const auto pairs = hn::SatWidenMulPairwiseAdd(Tag<int16_t>(), hn::BitCast(Tag<uint8_t>(), sum), inputs);
      return hn::BitCast(kInts, hn::Add(hn::BitCast(Tag<int16_t>(), sum), pairs));
    }
  });
}

}  // namespace

constexpr PeakKernels kPeakKernels{read, multiply_floats, multiply_bytes};

}  // namespace quern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace quern::cpu {

const PeakKernels& peak_kernels_for(Target target) { return QUERN_FOR_TARGET(target, kPeakKernels); }

}  // namespace quern::cpu
#endif
