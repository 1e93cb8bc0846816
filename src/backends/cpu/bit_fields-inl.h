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
  static HWY_NOINLINE void pack(const Words* fields, std::byte* packed) {
    Words vectors[kVectors];
    for (Words& bits : vectors) bits = hn::Zero(kWords);
    HWY_UNROLL(8)
    for (int field = 0; field < kCount; ++field) {
      for (int vector = first_vector(field); vector <= last_vector(field); ++vector) {
        const Piece piece = piece_of(field, vector);
        vectors[vector] = hn::Or(vectors[vector], move(fields[field], piece.field_bit, piece.cell_bit, piece.width));
      }
    }
    for (int vector = 0; vector < kVectors; ++vector) store_words(vectors[vector], packed + vector * kVectorBytes);
  }

  // This is quick only where `field` is a constant after unrolling.
  static HWY_INLINE Words unpack(const std::byte* packed, int field) {
    if (is_whole(field)) return read_piece(packed, field, field / kWhole);
    Words bits = hn::Zero(kWords);
    HWY_UNROLL(8)
    for (int i = 0; i < kMostPieces; ++i) {
      const int vector = first_vector(field) + i;
      if (vector <= last_vector(field)) bits = hn::Or(bits, read_piece(packed, field, vector));
    }
    return bits;
  }

 private:
  static constexpr int kWhole = kCellBits / kBits;
  static constexpr int kSpare = std::max(kCellBits % kBits, 1);  // unused if there are none
  static constexpr int kMostPieces = divide_up(kBits - 1, kSpare) + 1;

  // The bits of a field that one vector holds.
  struct Piece {
    int field_bit, cell_bit, width;
  };

  static HWY_INLINE bool is_whole(int field) { return kCount <= kVectors * kWhole || field < kVectors * kWhole; }
  // Where a field that isn't whole starts among the spare bits.
  static HWY_INLINE int spare_start(int field) { return (field - kVectors * kWhole) * kBits; }
  static HWY_INLINE int first_vector(int field) {
    return is_whole(field) ? field / kWhole : spare_start(field) / kSpare;
  }
  static HWY_INLINE int last_vector(int field) {
    return is_whole(field) ? field / kWhole : (spare_start(field) + kBits - 1) / kSpare;
  }

  static HWY_INLINE Piece piece_of(int field, int vector) {
    if (is_whole(field)) return {0, field % kWhole * kBits, kBits};
    const int start = spare_start(field) - vector * kSpare;
    const int first = HWY_MAX(start, 0);
    return {first - start, kWhole * kBits + first, HWY_MIN(start + kBits, kSpare) - first};
  }

  static HWY_INLINE Words read_piece(const std::byte* packed, int field, int vector) {
    const Piece piece = piece_of(field, vector);
    return move(load_words(packed + vector * kVectorBytes), piece.cell_bit, piece.field_bit, piece.width);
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
