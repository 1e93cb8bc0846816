// How a tile stores its codes: as runs of kWeights from each row, in kBytes. A run unpacks into steps, which are
// vectors with a level in each cell.
#if defined(QUERN_CPU_CODE_RUNS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QUERN_CPU_CODE_RUNS_INL_H
#undef QUERN_CPU_CODE_RUNS_INL_H
#else
#define QUERN_CPU_CODE_RUNS_INL_H
#endif

#include <algorithm>

#include "backends/cpu/bit_fields-inl.h"
#include "backends/cpu/tile_source-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quern::cpu::HWY_NAMESPACE {

template <class Cell>
constexpr int kStepCells = sizeof(uint32_t) / sizeof(Cell);

// Sixteen bytes, as little-endian words.
struct ByteTable {
  uint32_t first, second, third, fourth;
};

template <class Entry>
constexpr ByteTable byte_table(Entry entry) {
  uint32_t words[4] = {};
  for (int i = 0; i < 16; ++i) words[i / 4] |= static_cast<uint32_t>(entry(i) & 0xff) << i % 4 * 8;
  return {words[0], words[1], words[2], words[3]};
}

template <ByteTable kTable>
HWY_INLINE Words look_up_bytes(Words nibbles) {
  const Words table = hn::Dup128VecFromValues(kWords, kTable.first, kTable.second, kTable.third, kTable.fourth);
  return hn::TableLookupBytes(table, nibbles);
}

// A vector of bytes is one step, or two if cells have 16 bits.
template <class Cell>
HWY_INLINE Words step_of_bytes(Words bytes, int half) {
  if constexpr (sizeof(Cell) == 1) return bytes;
  const uint32_t first = half == 0 ? 0x80018000 : 0x80038002;
  constexpr uint32_t kNext = 0x00040004;
  return hn::TableLookupBytesOr0(
      bytes, hn::Dup128VecFromValues(kWords, first, first + kNext, first + 2 * kNext, first + 3 * kNext));
}

template <class Cell>
HWY_INLINE void append_bytes(Words bytes, Words*& steps) {
  for (size_t half = 0; half < sizeof(Cell); ++half) *steps++ = step_of_bytes<Cell>(bytes, half);
}

// Codes as bit fields. Products can unpack these a step at a time. A code is stored less kShift, modulo 256.
template <class Cell, int kBits, int kRunWeights, int kShift = 0>
struct IntegerRun {
  static constexpr int kWeights = kRunWeights;
  static constexpr int kSteps = kWeights / kStepCells<Cell>;
  using Fields = BitFields<Cell, kBits, kSteps>;
  static constexpr ptrdiff_t kBytes = Fields::kBytes;

  static HWY_NOINLINE void pack(const TileSource& source, int first, std::byte* packed) {
    constexpr Tag<uint8_t> kCodes;
    Words codes[kWeights / 4], steps[kSteps];
    transpose(source[0].codes + first, kWeights / 4, codes);
    Words* next = steps;
    for (const Words& four : codes) {
      append_bytes<Cell>(hn::BitCast(kWords, hn::Sub(hn::BitCast(kCodes, four), hn::Set(kCodes, kShift))), next);
    }
    Fields::pack(steps, packed);
  }

  static HWY_INLINE Words step(const std::byte* packed, int index) { return Fields::unpack(packed, index); }
};

// Codes of 4 bits, which pick their levels from a table.
template <class Cell, int kRunWeights, ByteTable kLevels>
struct TableRun : IntegerRun<uint8_t, 4, kRunWeights> {
  static HWY_INLINE Words step(const std::byte* packed, int index) {
    constexpr int kParts = sizeof(Cell);
    const Words codes = IntegerRun<uint8_t, 4, kRunWeights>::step(packed, index / kParts);
    return step_of_bytes<Cell>(look_up_bytes<kLevels>(codes), index % kParts);
  }
};

// Ten trits in each 16 bits, as the first digits of a fraction. One multiplication skips digits and another reads two.
// Those pairs come out in the bytes of a vector, the even ones from one reading and the odd ones from the next.
template <int kRunWeights>
class TernaryRun {
  static constexpr int kReadings = kRunWeights / 4;
  static constexpr int kWordReadings = 5;
  static constexpr int kVectors = divide_up(kReadings, kWordReadings);
  static constexpr uint16_t kPowers[kWordReadings + 1] = {1, 9, 81, 729, 6561, 59049};
  static constexpr Tag<uint16_t> kShorts{};

 public:
  static constexpr int kWeights = kRunWeights;
  static constexpr ptrdiff_t kBytes = kVectors * kVectorBytes;

  static HWY_NOINLINE void pack(const TileSource& source, int first, std::byte* packed) {
    Words steps[kReadings];
    transpose(source[0].codes + first, kReadings, steps);
    for (int vector = 0; vector < kVectors; ++vector) {
      auto digits = hn::Zero(kShorts);
      for (int reading = vector * kWordReadings; reading < (vector + 1) * kWordReadings; ++reading) {
        digits = hn::Mul(digits, hn::Set(kShorts, 9));
        if (reading >= kReadings) continue;
        const auto pairs = hn::MulAdd(hn::BitCast(kShorts, steps[reading & ~1]), hn::Set(kShorts, 3),
                                      hn::BitCast(kShorts, steps[reading | 1]));
        digits = hn::Add(digits, hn::And(hn::ShiftRightSame(pairs, reading % 2 * 8), hn::Set(kShorts, 0xff)));
      }
      HWY_ALIGN uint16_t words[2 * kLanes];
      hn::Store(digits, kShorts, words);
      for (uint16_t& word : words) word = divide_up<uint32_t>(uint32_t{word} << 16, kPowers[kWordReadings]);
      std::memcpy(packed + vector * kVectorBytes, words, kVectorBytes);
    }
  }

  static HWY_INLINE void unpack(const std::byte* HWY_RESTRICT packed, Words* HWY_RESTRICT steps) {
    constexpr ByteTable kFirsts = byte_table([](int pair) { return pair / 3; });
    constexpr ByteTable kSeconds = byte_table([](int pair) { return pair % 3; });
    HWY_UNROLL(32)
    for (int reading = 0; reading < kReadings; reading += 2) {
      const Words pairs =
          hn::OrAnd(read(packed, reading, 9), read(packed, reading + 1, 9 << 8), hn::Set(kWords, 0xff00ff00));
      steps[reading] = look_up_bytes<kFirsts>(pairs);
      steps[reading + 1] = look_up_bytes<kSeconds>(pairs);
    }
  }

 private:
  static HWY_INLINE Words read(const std::byte* packed, int reading, uint16_t factor) {
    auto fractions = hn::BitCast(kShorts, load_words(packed + reading / kWordReadings * kVectorBytes));
    // Given a constant, the compiler would put shifts and additions in the multiplication's place.
    if (reading % kWordReadings != 0) {
      fractions = hn::Mul(fractions, in_register(hn::Set(kShorts, kPowers[reading % kWordReadings])));
    }
    return hn::BitCast(kWords, hn::MulHigh(fractions, hn::Set(kShorts, factor)));
  }
};

}  // namespace quern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
