// Inputs rounded to integers, and their products with integer codes.
#if defined(QUERN_CPU_INTEGER_INPUTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QUERN_CPU_INTEGER_INPUTS_INL_H
#undef QUERN_CPU_INTEGER_INPUTS_INL_H
#else
#define QUERN_CPU_INTEGER_INPUTS_INL_H
#endif

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "backends/cpu/panels-inl.h"
#include "formats/block.h"

HWY_BEFORE_NAMESPACE();
namespace quern::cpu::HWY_NAMESPACE {

// Whether one instruction adds four byte products to a 32-bit sum. If not, pairs of them go to 16-bit sums.
constexpr bool kHasQuadProducts = !HWY_ARCH_X86 || HWY_TARGET <= HWY_AVX3_DL;

// What turns a tile's integer sums for one group of inputs into floats.
struct GroupFactors {
  Floats scale, offset;
  Floats scaled_anchor;
};

// Small integers added to the bits of this float add to its value. A sum that starts there needs no conversion:
// the instruction that scales it takes the scaled anchor off again, with the same single rounding.
constexpr float kAnchor = 0x1.8p23F;

// How a group's products are added up.
enum class Summing {
  kPlain,     // in 32 bits
  kAnchored,  // in 32 bits, from kAnchor
  kInPairs,   // in two sums of 16 bits, which may wrap on the way but must end in range
};

// One token's inputs for a chunk of columns, rounded to Value in groups of kGroupSize with a float scale each.
template <class Value, int kGroupSize, Summing kSumming, bool kForBias, bool kForOffset>
struct IntegerInputs {
  using Cell = std::make_unsigned_t<Value>;                    // holds the code that meets one value
  using Code = std::conditional_t<HWY_ARCH_X86, Cell, Value>;  // how the processor reads a cell
  static constexpr int kGroup = kGroupSize;
  static constexpr int kGroups = kChunkColumns / kGroup;
  static constexpr bool kHasOffset = kForOffset;
  // A step multiplies a 32-bit lane of codes by as many values.
  static constexpr int kStepValues = sizeof(int32_t) / sizeof(Value);
  static constexpr int kGroupSteps = kGroup / kStepValues;
  static constexpr bool kPairSums = kSumming == Summing::kInPairs;
  static constexpr bool kAnchored = kSumming == Summing::kAnchored;
  static constexpr int32_t kOrigin = kAnchored ? std::bit_cast<int32_t>(kAnchor) : 0;

  Value values[kChunkColumns];
  float scales[kGroups];
  // What a group's integer sum starts from, which cancels the bias of the codes.
  [[no_unique_address]] std::array<int32_t, kForBias ? kGroups : 0> starts;
  // Of the rounded inputs, so that the rounding error meets whole weights, which are centred on zero.
  [[no_unique_address]] std::array<float, kForOffset ? kGroups : 0> totals;

  [[nodiscard]] HWY_INLINE Ints start(ptrdiff_t group) const {
    if constexpr (kForBias) return hn::Set(kInts, starts[group]);
    return hn::Set(kInts, kOrigin);
  }

  [[nodiscard]] HWY_INLINE Ints broadcast(ptrdiff_t group, int step) const {
    int32_t lane = 0;
    std::memcpy(&lane, &values[group * kGroup + step * kStepValues], sizeof lane);
    return hn::Set(kInts, lane);
  }

  static HWY_INLINE Ints add_step(Ints sum, Words codes, Ints lane) {
    const Tag<int16_t> shorts;
    const auto inputs = hn::BitCast(Tag<Value>(), lane);
    if constexpr (sizeof(Value) == 2 && HWY_ARCH_X86) {
      // One instruction with VNNI. Only x86 keeps the lanes in order.
      Ints unused = hn::Zero(kInts);
      return hn::ReorderWidenMulAccumulate(kInts, hn::BitCast(shorts, codes), inputs, sum, unused);
    } else if constexpr (sizeof(Value) == 2) {
      return hn::Add(sum, hn::WidenMulPairwiseAdd(kInts, hn::BitCast(shorts, codes), inputs));
    } else if constexpr (!kHasQuadProducts) {
      const auto pairs = hn::SatWidenMulPairwiseAdd(shorts, hn::BitCast(Tag<uint8_t>(), codes), inputs);
      if constexpr (kPairSums) return hn::BitCast(kInts, hn::Add(hn::BitCast(shorts, sum), pairs));
      return hn::Add(sum, hn::WidenMulPairwiseAdd(kInts, pairs, hn::Set(shorts, 1)));
    } else {
      return hn::SumOfMulQuadAccumulate(kInts, hn::BitCast(Tag<Code>(), codes), inputs, sum);
    }
  }

  // Adds a group's finished sum to `total`. Every kernel rounds here and nowhere else, so they agree to the bit.
  [[nodiscard]] HWY_INLINE Floats add_group(Floats total, ptrdiff_t group, Ints sum,
                                            const GroupFactors& factors) const {
    if constexpr (kPairSums) {
      const Tag<int16_t> shorts;
      sum = hn::WidenMulPairwiseAdd(kInts, hn::BitCast(shorts, sum), hn::Set(shorts, 1));
    }
    if constexpr (kForOffset) total = hn::MulAdd(factors.offset, hn::Set(kFloats, totals[group]), total);
    const Floats scaled = kAnchored ? hn::MulSub(hn::BitCast(kFloats, sum), factors.scale, factors.scaled_anchor)
                                    : hn::Mul(hn::ConvertTo(kFloats, sum), factors.scale);
    return hn::MulAdd(scaled, hn::Set(kFloats, scales[group]), total);
  }

  HWY_INLINE void encode(const float* input, int group, int code_bias) {
    constexpr hn::CappedTag<float, 8> kPart;
    constexpr hn::RebindToSigned<decltype(kPart)> kPartInts;
    constexpr hn::Rebind<Value, decltype(kPart)> kPartValues;
    constexpr int kPartLanes = hn::MaxLanes(kPart);
    constexpr float kLimit = hwy::LimitsMax<Value>();

    // Compared as integers, a NaN wins, and so reaches the result. The floor keeps the reciprocal finite.
    auto bits = hn::BitCast(kPartInts, hn::Set(kPart, 1e-30F));
    for (int i = 0; i < kGroup; i += kPartLanes) {
      bits = hn::Max(bits, hn::BitCast(kPartInts, hn::Abs(hn::LoadU(kPart, input + i))));
    }
    const auto largest = hn::BitCast(kPart, hn::MaxOfLanes(kPartInts, bits));
    const auto factor = hn::Div(hn::Set(kPart, kLimit), largest);
    scales[group] = hn::GetLane(largest) * (1 / kLimit);

    auto sums = hn::Zero(kPartInts);
    for (int i = 0; i < kGroup; i += kPartLanes) {
      const auto rounded = hn::NearestInt(hn::Mul(hn::LoadU(kPart, input + i), factor));
      hn::StoreU(hn::DemoteTo(kPartValues, rounded), kPartValues, &values[group * kGroup + i]);
      sums = hn::Add(sums, rounded);
    }
    if constexpr (kForOffset) totals[group] = scales[group] * static_cast<float>(hn::ReduceSum(kPartInts, sums));
    if constexpr (kForBias) {
      // Each 16-bit sum starts from its own pairs' share: the first two of every four values, or the last two.
      constexpr int kSecond = kPairSums ? 1 << 16 : 1;
      const auto shares =
          hn::Dup128VecFromValues(kPartInts, -code_bias, -code_bias, -code_bias * kSecond, -code_bias * kSecond);
      const auto start = static_cast<uint32_t>(hn::ReduceSum(kPartInts, hn::Mul(sums, shares)));
      // A negative first share has borrowed from the second.
      starts[group] = kOrigin + static_cast<int32_t>(kPairSums ? start + ((start & 0x8000U) << 1) : start);
    }
  }
};

template <class Inputs>
HWY_NOINLINE void encode_groups(std::span<const float> input, Strided<std::byte> chunks, int code_bias) {
  for (size_t start = 0; start < input.size(); start += Inputs::kGroup) {
    auto* chunk = reinterpret_cast<Inputs*>(chunks.row(start / kChunkColumns));
    chunk->encode(&input[start], start % kChunkColumns / Inputs::kGroup, code_bias);
  }
}

template <class Inputs, int kCodeBias>
void encode_integers(std::span<const float> input, Strided<std::byte> chunks) {
  encode_groups<Inputs>(input, chunks, kCodeBias);
}

// The range of a format's levels.
template <class Block>
constexpr std::pair<int, int> kLevelRange = [] {
  std::pair range{UINT8_MAX, 0};
  for (int code = 0; code < (Block::kClass == CodeClass::kTernary ? 3 : 1 << Block::kCodeBits); ++code) {
    range = {std::min(range.first, Block::level(code)), std::max(range.second, Block::level(code))};
  }
  return range;
}();

// How finely inputs are rounded for a format: to 16 bits, or in groups of 16, or in smaller groups than its blocks.
template <class Block>
class InputChoice {
  static constexpr int kTop = kLevelRange<Block>.second;
  static constexpr int kLargest = std::max(Block::kCodeBias - kLevelRange<Block>.first, kTop - Block::kCodeBias);
  // Otherwise a pair of byte products could saturate.
  static constexpr bool kBytes = kHasQuadProducts || kTop <= INT8_MAX;
  static constexpr bool fits_pairs(int group) { return kLargest * INT8_MAX * (group / 2) <= INT16_MAX; }
  static constexpr bool kInPairs = kBytes && !kHasQuadProducts && fits_pairs(16);
  static constexpr bool kWideGroups =
      Block::kGroupWeights % 32 == 0 && (!kBytes || (Block::kBlockWeights > 32 && (!kInPairs || fits_pairs(32))));
  // A scale times the anchor must be exact and finite.
  static constexpr bool kAnchored =
      kHasQuadProducts && HWY_NATIVE_FMA && hwy::IsSameEither<ScaleOf<Block>, Half, HalvedE4M3>();

 public:
  // Arm multiplies signed bytes, so this is taken off levels that wouldn't fit one.
  static constexpr int kLevelShift = !HWY_ARCH_X86 && kTop > INT8_MAX ? 128 : 0;
  static constexpr int kBias = Block::kCodeBias - kLevelShift;
  using Inputs = IntegerInputs<std::conditional_t<kBytes, int8_t, int16_t>, kWideGroups ? 32 : 16,
                               kInPairs    ? Summing::kInPairs
                               : kAnchored ? Summing::kAnchored
                                           : Summing::kPlain,
                               kBias != 0, Block::kHasOffset>;
};

}  // namespace quern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
