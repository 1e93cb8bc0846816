// The runs of codebook formats: the indexes of a block, and then its flags.
#if defined(QUERN_CPU_CODEBOOK_RUNS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QUERN_CPU_CODEBOOK_RUNS_INL_H
#undef QUERN_CPU_CODEBOOK_RUNS_INL_H
#else
#define QUERN_CPU_CODEBOOK_RUNS_INL_H
#endif

#include <array>
#include <bit>

#include "backends/cpu/code_runs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quern::cpu::HWY_NAMESPACE {

// A codebook with weight i of an entry in byte i % 4, where a step has it, and in nibble i / 4 of that.
template <class Codebook>
const uint32_t* entries_by_step() {
  alignas(64) static const auto entries = [] {
    std::array<uint32_t, size_t{1} << Codebook::kIndexBits> moved{};
    for (size_t index = 0; index < moved.size(); ++index) {
      for (int i = 0; i < Codebook::kEntryWeights; ++i) {
        moved[index] |= (Codebook::entries()[index] >> 4 * i & 15U) << (i % 4 * 8 + i / 4 * 4);
      }
    }
    return moved;
  }();
  return entries.data();
}

// The entries that the low or the high 16 bits of each of `pairs` name. Below 16 lanes, plain loads beat a gather.
template <class Lanes>
HWY_INLINE hn::Vec<Lanes> look_up_entries(Lanes tag, const uint32_t* entries, const uint32_t* pairs, int half) {
  if constexpr (hn::MaxLanes(Lanes()) == 4) {
    auto picked = hn::Zero(tag);
    HWY_UNROLL(4)
    for (int lane = 0; lane < 4; ++lane) {
      const uint32_t entry = entries[pairs[lane] >> 16 * half & 0xffff];
      picked = lane == 0 ? hn::Set(tag, entry) : hn::InsertLane(picked, lane, entry);
    }
    return picked;
  } else if constexpr (hn::MaxLanes(Lanes()) == 8) {
    constexpr hn::Half<Lanes> kHalf;
    return hn::Combine(tag, look_up_entries(kHalf, entries, pairs + 4, half),
                       look_up_entries(kHalf, entries, pairs, half));
  } else {
    const auto indexes = hn::And(hn::ShiftRightSame(hn::Load(tag, pairs), 16 * half), hn::Set(tag, 0xffff));
    return hn::GatherIndex(tag, entries, hn::BitCast(hn::RebindToSigned<Lanes>(), indexes));
  }
}

// Flags unpack into a word for each 32 weights. Bit e of its nibbles has the flags of the e-th eight, in the order of
// entries_by_step(). This is the bit of a byte that a step's flags are in.
constexpr int flag_bit(int step) { return step % 2 * 4 + step / 2; }

// A flag for each weight. If they are even, the nibbles are stored as running parities, of which the last is 0.
template <int kWeights, bool kEven>
struct OwnFlags {
  static constexpr int kCount = kWeights / 32;
  using Fields = BitFields<uint32_t, kEven ? 28 : 32, kCount>;
  static constexpr ptrdiff_t kBytes = Fields::kBytes;

  static HWY_INLINE void pack(const Words* steps, std::byte* packed) {
    Words words[kCount];
    for (Words& word : words) {
      word = hn::Zero(kWords);
      for (int step = 0; step < 8; ++step) word = hn::Or(word, hn::ShiftLeftSame(*steps++, flag_bit(step)));
      for (int shift = 4; kEven && shift < 32; shift *= 2) word = hn::Xor(word, hn::ShiftLeftSame(word, shift));
    }
    Fields::pack(words, packed);
  }

  static HWY_INLINE Words unpack(const std::byte* packed, int index) {
    const Words word = Fields::unpack(packed, index);
    return kEven ? hn::Xor(word, hn::ShiftLeft<4>(word)) : word;
  }
};

// A flag for each 8 weights or for each 32, all in one lane.
template <int kWeights, int kFlagWeights>
struct SharedFlags {
  static constexpr int kCount = kWeights / kFlagWeights;
  using Bits = hwy::UnsignedFromSize<std::bit_ceil(divide_up<size_t>(kCount, 8))>;
  static constexpr ptrdiff_t kBytes = kLanes * sizeof(Bits);

  static HWY_INLINE void pack(const Words* steps, std::byte* packed) {
    Words bits = hn::Zero(kWords);
    for (int flag = 0; flag < kCount; ++flag) {
      bits = hn::Or(bits, hn::ShiftLeftSame(hn::And(steps[flag * kFlagWeights / 4], hn::Set(kWords, 1)), flag));
    }
    store_narrow<Bits>(bits, packed);
  }

  static HWY_INLINE Words unpack(const std::byte* packed, int index) {
    const Words bits = load_narrow<Bits>(packed);
    if constexpr (kFlagWeights == 32) {
      return hn::BitCast(kWords, hn::BroadcastSignBit(hn::BitCast(kInts, hn::ShiftLeftSame(bits, 31 - index))));
    }
    return hn::Mul(hn::And(hn::ShiftRightSame(bits, 4 * index), hn::Set(kWords, 15)), hn::Set(kWords, 0x11111111));
  }
};

template <class Cell, int kRunWeights, class Codebook, class Flags, int kCodeBits, ByteTable kLevels>
class CodebookRun {
  static constexpr int kEntrySteps = Codebook::kEntryWeights / 4;
  static constexpr int kIndexVectors = kRunWeights / Codebook::kEntryWeights / 2;
  using Indexes = BitFields<uint16_t, Codebook::kIndexBits, kIndexVectors>;

  static_assert(Codebook::kEntryWeights == 4 || Codebook::kEntryWeights == 8);

 public:
  static constexpr int kWeights = kRunWeights;
  static constexpr ptrdiff_t kBytes = Indexes::kBytes + Flags::kBytes;

  static HWY_NOINLINE void pack(const TileSource& source, int first, std::byte* packed) {
    Words words[kWeights / 4];
    transpose(source[0].indexes + first / Codebook::kEntryWeights, kIndexVectors, words);
    Indexes::pack(words, packed);
    transpose(source[0].codes + first, kWeights / 4, words);
    Flags::pack(words, packed + Indexes::kBytes);
  }

  static HWY_INLINE void unpack(const std::byte* packed, Words* steps) {
    const uint32_t* entries = entries_by_step<Codebook>();
    HWY_ALIGN uint32_t indexes[kIndexVectors][kLanes];
    Words flags[kWeights / 32];
    HWY_UNROLL(32)
    for (int i = 0; i < kIndexVectors; ++i) {
      hn::Store(Indexes::unpack(packed, i), kWords, indexes[i]);
    }
    HWY_UNROLL(8)
    for (int i = 0; i < kWeights / 32; ++i) flags[i] = Flags::unpack(packed + Indexes::kBytes, i);
    HWY_UNROLL(1)
    for (int part = 0; part < kWeights / 32; ++part) {
      HWY_UNROLL(8)
      for (int step = 0; step < 8; step += kEntrySteps) {
        const int entry = step / kEntrySteps;
        const Words picked = look_up_entries(kWords, entries, indexes[part * 4 / kEntrySteps + entry / 2], entry % 2);
        append_levels(picked, flags[part], flag_bit(step), steps);
      }
    }
  }

 private:
  static HWY_INLINE void append_levels(Words entry, Words flags, int bit, Words*& steps) {
    constexpr int kTop = kCodeBits - 1;
    const Words on_top = bit <= kTop ? hn::ShiftLeftSame(flags, kTop - bit) : hn::ShiftRightSame(flags, bit - kTop);
    const Words codes =
        hn::OrAnd(entry, on_top, hn::Set(kWords, (kEntrySteps == 1 ? 0x01010101U : 0x11111111U) << kTop));
    if constexpr (kEntrySteps == 1) {
      append_bytes<Cell>(look_up_bytes<kLevels>(codes), steps);
    } else {
      const Words nibbles = hn::Set(kWords, 0x0f0f0f0f);
      append_bytes<Cell>(look_up_bytes<kLevels>(hn::And(codes, nibbles)), steps);
      append_bytes<Cell>(look_up_bytes<kLevels>(hn::And(hn::ShiftRight<4>(codes), nibbles)), steps);
    }
  }
};

template <class Block>
using FlagsOf = std::conditional_t<Block::kFlagWeights % 8 == 0,
                                   SharedFlags<Block::kBlockWeights, Block::kFlagWeights % 32 == 0 ? 32 : 8>,
                                   OwnFlags<Block::kBlockWeights, Block::kHasEvenFlags>>;

}  // namespace quern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
