// Packs fields of any width without waste, so that most of them come out with a shift and a mask.
#if defined(QUERN_CPU_BIT_FIELDS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QUERN_CPU_BIT_FIELDS_INL_H
#undef QUERN_CPU_BIT_FIELDS_INL_H
#else
#define QUERN_CPU_BIT_FIELDS_INL_H
#endif

#include <algorithm>

#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quern::cpu::HWY_NAMESPACE {

// kCount fields of kBits in each Cell of a run of vectors. Each vector's cells take as many whole fields as fit.
// The bits to spare at their tops, taken in order, hold the remaining fields.
template <class Cell, int kBits, int kCount>
class BitFields {
  static constexpr int kCellBits = 8 * sizeof(Cell);

 public:
  static constexpr int kVectors = divide_up(kCount * kBits, kCellBits);
  static constexpr ptrdiff_t kBytes = kVectors * kVectorBytes;

  // Reads kCount vectors with one field in each cell.
  static HWY_INLINE void pack(const uint32_t* fields, std::byte* packed) {
    HWY_UNROLL(16)
    for (int vector = 0; vector < kVectors; ++vector) {
      Words bits = hn::Zero(kWords);
      HWY_UNROLL(32)
      for (int field = 0; field < kCount; ++field) {
        const auto [field_bit, cell_bit, width] = piece_of(field, vector);
        if (width > 0)
          bits = hn::Or(bits, move(hn::LoadU(kWords, fields + field * kLanes), field_bit, cell_bit, width));
      }
      store_words(bits, packed + vector * kVectorBytes);
    }
  }

  // This is quick only where `field` is a constant after unrolling.
  static HWY_INLINE Words unpack(const std::byte* packed, int field) {
    Words bits = hn::Zero(kWords);
    HWY_UNROLL(16)
    for (int vector = 0; vector < kVectors; ++vector) {
      const Piece piece = piece_of(field, vector);
      if (piece.width <= 0) continue;
      const Words source = load_words(packed + vector * kVectorBytes);
      bits = hn::Or(bits, move(source, piece.cell_bit, piece.field_bit, piece.width));
    }
    return bits;
  }

 private:
  static constexpr int kWhole = kCellBits / kBits;
  static constexpr int kSpare = kCellBits % kBits;

  // The bits of a field that one vector holds.
  struct Piece {
    int field_bit, cell_bit, width;
  };

  static HWY_INLINE Piece piece_of(int field, int vector) {
    if (field < kVectors * kWhole) return {0, field % kWhole * kBits, field / kWhole == vector ? kBits : 0};
    const int start = (field - kVectors * kWhole) * kBits - vector * kSpare;
    const int first = HWY_MAX(start, 0);
    return {first - start, kWhole * kBits + first, HWY_MIN(start + kBits, kSpare) - first};
  }

  static HWY_INLINE Words move(Words bits, int from, int to, int width) {
    if (width == kCellBits) return bits;
    constexpr uint32_t kEachCell = UINT32_MAX / hwy::LimitsMax<Cell>();
    if (from > to) bits = hn::ShiftRightSame(bits, from - to);
    if (from < to) bits = hn::ShiftLeftSame(bits, to - from);
    return hn::And(bits, hn::Set(kWords, (((1U << width) - 1) << to) * kEachCell));
  }
};

}  // namespace quern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
