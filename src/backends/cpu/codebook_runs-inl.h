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

// An entry for each lane. Below 16 lanes, plain loads beat a gather.
template <class Lanes>
HWY_INLINE hn::Vec<Lanes> look_up_entries(Lanes tag, const uint32_t* entries, const uint16_t* indexes) {
  if constexpr (hn::MaxLanes(Lanes()) == 4) {
    // Loads are what limits this, so one brings all four indexes. The empty asm keeps the compiler to that plan.
    uint64_t four = 0;
    std::memcpy(&four, indexes, sizeof four);
    auto picked = hn::Zero(tag);
    HWY_UNROLL(4)
    for (int lane = 0; lane < 4; ++lane, four >>= 16) {
      asm("" : "+r"(four));
      const uint32_t* entry = entries + (lane == 3 ? four : four & 0xffff);
      picked = lane == 0 ? hn::ResizeBitCast(tag, hn::LoadU(hn::CappedTag<uint32_t, 1>(), entry))
                         : hn::InsertLane(picked, lane, *entry);
    }
    return picked;
  } else if constexpr (hn::MaxLanes(Lanes()) == 8) {
    constexpr hn::Half<Lanes> kHalf;
    return hn::Combine(tag, look_up_entries(kHalf, entries, indexes + 4), look_up_entries(kHalf, entries, indexes));
  } else {
    const auto wide = hn::PromoteTo(hn::RebindToSigned<Lanes>(), hn::Load(hn::Rebind<uint16_t, Lanes>(), indexes));
    return hn::GatherIndex(tag, entries, wide);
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

// Thirty-two weights of each row, halfway to their levels. Products can take the rest of the way a step at a time.
template <int kEntryWeights, int kCodeBits, ByteTable kLevels>
struct OpenedRun {
  static_assert(kEntryWeights == 4 || kEntryWeights == 8);

  static constexpr int kWeights = 32;
  static constexpr int kIndexVectors = kWeights / kEntryWeights / 2;
  static constexpr ptrdiff_t kBytes = (kIndexVectors + 2) * kVectorBytes;
  static constexpr bool kIsInCache = true;
  static constexpr bool kNeedsManyRegisters = kEntryWeights == 4;

  alignas(kVectorBytes) uint16_t indexes[kIndexVectors][2 * kLanes];
  Words flags;
  const uint32_t* entries;

  // Steps come in order. `codes` keeps a look-up for the next, if that has the same entries.
  static HWY_INLINE Words step(const std::byte* bytes, int index, Words& codes) {
    static_assert(sizeof(OpenedRun) == kBytes);
    constexpr int kEntrySteps = kEntryWeights / 4, kTop = kCodeBits - 1;
    const auto& run = *reinterpret_cast<const OpenedRun*>(bytes);
    if (index % kEntrySteps == 0) {
      const int entry = index / kEntrySteps, bit = flag_bit(index);
      const Words on_top =
          bit <= kTop ? hn::ShiftLeftSame(run.flags, kTop - bit) : hn::ShiftRightSame(run.flags, bit - kTop);
      codes = hn::OrAnd(look_up_entries(kWords, run.entries, run.indexes[entry / 2] + entry % 2 * kLanes), on_top,
                        hn::Set(kWords, (kEntrySteps == 1 ? 0x01010101U : 0x11111111U) << kTop));
    }
    const Words in_place = index % kEntrySteps == 0 ? codes : hn::ShiftRight<4>(codes);
    // A byte shuffle on x86 ignores bits 4 to 6, and codes of 3 bits leave bit 7 clear.
    constexpr bool kNeedsMask = kEntrySteps == 2 && (!HWY_ARCH_X86 || HWY_TARGET == HWY_SSE2 || kCodeBits > 3);
    return look_up_bytes<kLevels>(kNeedsMask ? hn::And(in_place, hn::Set(kWords, 0x0f0f0f0f)) : in_place);
  }
};

template <int kRunWeights, class Codebook, class Flags, int kCodeBits, ByteTable kLevels>
class CodebookRun {
  static constexpr int kIndexVectors = kRunWeights / Codebook::kEntryWeights / 2;
  static constexpr Tag<uint16_t> kShorts{};
  using Indexes = BitFields<uint16_t, Codebook::kIndexBits, kIndexVectors>;

 public:
  using Opened = OpenedRun<Codebook::kEntryWeights, kCodeBits, kLevels>;
  static constexpr int kWeights = kRunWeights;
  static constexpr ptrdiff_t kBytes = Indexes::kBytes + Flags::kBytes;

  static HWY_NOINLINE void pack(const TileSource& source, int first, std::byte* packed) {
    Words words[kWeights / 4];
    transpose(source[0].indexes + first / Codebook::kEntryWeights, kIndexVectors, words);
    // A lane has two indexes of its row. This puts the first of all rows before the second of any.
    for (Words& pairs : std::span(words, kIndexVectors)) {
      const auto shorts = hn::BitCast(kShorts, pairs);
      pairs = hn::BitCast(kWords, hn::ConcatEven(kShorts, hn::BitCast(kShorts, hn::ShiftRight<16>(pairs)), shorts));
    }
    Indexes::pack(words, packed);
    transpose(source[0].codes + first, kWeights / 4, words);
    Flags::pack(words, packed + Indexes::kBytes);
  }

  static HWY_NOINLINE void open(const std::byte* HWY_RESTRICT packed, Opened* HWY_RESTRICT parts) {
    prefetch<kBytes>(packed + kPrefetchBytes);
    const uint32_t* entries = entries_by_step<Codebook>();
    HWY_UNROLL(32)
    for (int i = 0; i < kIndexVectors; ++i) {
      hn::Store(hn::BitCast(kShorts, Indexes::unpack(packed, i)), kShorts,
                parts[i / Opened::kIndexVectors].indexes[i % Opened::kIndexVectors]);
    }
    HWY_UNROLL(8)
    for (int i = 0; i < kWeights / Opened::kWeights; ++i) {
      parts[i].flags = Flags::unpack(packed + Indexes::kBytes, i);
      parts[i].entries = entries;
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
