// The scales and offsets of a tile.
#if defined(QUERN_CPU_FACTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QUERN_CPU_FACTORS_INL_H
#undef QUERN_CPU_FACTORS_INL_H
#else
#define QUERN_CPU_FACTORS_INL_H
#endif

#include <bit>

#include "backends/cpu/bit_fields-inl.h"
#include "backends/cpu/integer_inputs-inl.h"
#include "backends/cpu/tile_source-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quern::cpu::HWY_NAMESPACE {

// The other number types of formats/scales.h.
HWY_INLINE Floats load_floats(const Single* singles) {
  return hn::BitCast(kFloats, load_words(reinterpret_cast<const std::byte*>(singles)));
}

HWY_INLINE Floats load_floats(const HalvedE8M0* powers) {
  const Ints bits = hn::BitCast(kInts, load_narrow<uint8_t>(reinterpret_cast<const std::byte*>(powers)));
  const Ints one = hn::Set(kInts, 1);
  // The second is the greater only for the two subnormal values.
  return hn::BitCast(kFloats, hn::Max(hn::ShiftLeft<23>(hn::Sub(bits, one)), hn::ShiftLeft<21>(hn::Add(bits, one))));
}

HWY_INLINE Floats load_floats(const HalvedE4M3* numbers) {
  const auto bits = hn::PromoteTo(kHalfBits, hn::LoadU(hn::Rebind<uint8_t, Tag<float>>(), &numbers->bits));
  const auto ones = hn::Set(kHalfBits, 0x7f);
  const auto halves = hn::IfThenZeroElse(hn::Eq(bits, ones), hn::ShiftLeft<7>(hn::And(bits, ones)));
  return hn::Mul(hn::PromoteTo(kFloats, hn::BitCast(kHalves, halves)), hn::Set(kFloats, 128));
}

// The members of a format that bear on its factors, so that formats which agree in them share code.
struct FactorShape {
  int block_weights, scale_weights, group_weights;
  int field_bits, field_bias, field_step;
  bool has_offset;
  uint32_t unit_bits;
};

// A block's factors are the fields of its groups, then its float scales and its offset as the file has them.
template <FactorShape kShape, class Scale, class Offset, int kInputGroup, bool kAnchored>
class BlockFactors {
  static constexpr int kKinds = kShape.has_offset ? 2 : 1;
  static constexpr int kFields = kShape.field_bits > 0 ? kShape.block_weights / kShape.group_weights* kKinds : 0;
  static constexpr int kScales = kShape.block_weights / kShape.scale_weights;
  using Fields = BitFields<uint32_t, std::max(kShape.field_bits, 1), kFields>;
  static constexpr ptrdiff_t kScaleBytes = kLanes * sizeof(Scale);
  static constexpr ptrdiff_t kOffsetStart = Fields::kBytes + kScales * kScaleBytes;

  static_assert(kShape.group_weights % kInputGroup == 0 && kShape.field_bits <= 8);

 public:
  static constexpr ptrdiff_t kBytes = kOffsetStart + (kShape.has_offset ? kLanes * sizeof(Offset) : 0);

  static HWY_NOINLINE void pack(const TileSource& source, int blocks, std::byte* packed) {
    Words fields[2 * RowChunk::kMaxGroups], numbers[2 * RowChunk::kMaxGroups];
    transpose(source[0].fields, blocks * kFields, fields);
    transpose(source[0].numbers, blocks * (kScales + kKinds - 1), numbers);
    const Words* number = numbers;
    for (ptrdiff_t block = 0; block < blocks; ++block, packed += kBytes) {
      if constexpr (kFields > 0) Fields::pack(fields + block * kFields, packed);
      for (int i = 0; i < kScales; ++i) {
        store_narrow<decltype(Scale::bits)>(*number++, packed + Fields::kBytes + i * kScaleBytes);
      }
      if constexpr (kShape.has_offset) store_narrow<decltype(Offset::bits)>(*number++, packed + kOffsetStart);
    }
  }

  // Fills factors[group of the inputs][kPanelTiles] for the first `tiles`.
  static HWY_NOINLINE void unpack(Strided<const std::byte> packed, int tiles, int blocks, GroupFactors* factors) {
    HWY_UNROLL(1)
    for (int tile = 0; tile < tiles; ++tile) {
      HWY_UNROLL(1)
      for (ptrdiff_t block = 0; block < blocks; ++block) {
        unpack_block(packed.row(tile) + block * kBytes,
                     factors + block * (kShape.block_weights / kInputGroup) * kPanelTiles + tile);
      }
    }
  }

 private:
  static HWY_INLINE void unpack_block(const std::byte* HWY_RESTRICT packed, GroupFactors* HWY_RESTRICT factors) {
    constexpr auto kUnit = std::bit_cast<float>(kShape.unit_bits);
    prefetch<kBytes>(packed + kPrefetchBytes);
    const auto* scales = reinterpret_cast<const Scale*>(packed + Fields::kBytes);
    Floats scale = hn::Zero(kFloats), offset = hn::Zero(kFloats);
    if constexpr (kShape.has_offset) offset = load_floats(reinterpret_cast<const Offset*>(packed + kOffsetStart));
    HWY_UNROLL(16)
    for (int start = 0; start < kShape.block_weights; start += kInputGroup, factors += kPanelTiles) {
      if (start % kShape.scale_weights == 0) {
        scale = load_floats(scales + start / kShape.scale_weights * kLanes);
        if constexpr (kUnit != 1) scale = hn::Mul(scale, hn::Set(kFloats, kUnit));
      }
      const int field = start / kShape.group_weights * kKinds;
      factors->scale = times_field<kShape.field_step, kShape.field_bias>(scale, packed, field);
      // Exact, as such a scale has at most 20 significant bits and the anchor 2.
      if constexpr (kAnchored) factors->scaled_anchor = hn::Mul(factors->scale, hn::Set(kFloats, kAnchor));
      if constexpr (kShape.has_offset) factors->offset = times_field<1, 0>(offset, packed, field + 1);
    }
  }

  // A half times a field is exact in float, so this is the format's own value.
  template <int kStep, int kBias>
  static HWY_INLINE Floats times_field(Floats shared, const std::byte* packed, int field) {
    if constexpr (kFields == 0) {
      return shared;
    } else {
      const Floats own = hn::ConvertTo(kFloats, hn::BitCast(kInts, Fields::unpack(packed, field)));
      const Floats step = kStep == 1 ? shared : hn::Mul(shared, hn::Set(kFloats, kStep));
      if constexpr (kBias == 0) return hn::Mul(step, own);
      return hn::MulSub(step, own, hn::Mul(shared, hn::Set(kFloats, kBias)));
    }
  }
};

template <class Block, class Inputs>
using FactorsOf = BlockFactors<FactorShape{Block::kBlockWeights, kScaleWeights<Block>, Block::kGroupWeights,
                                           Block::kGroupScaleBits, Block::kGroupScaleBias, Block::kGroupScaleStep,
                                           Block::kHasOffset, std::bit_cast<uint32_t>(Block::kUnit)},
                               ScaleOf<Block>, decltype(Block{}.offset()), Inputs::kGroup, Inputs::kAnchored>;

}  // namespace quern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
