// Products in float, for attention and for the float formats.
#if defined(QUERN_CPU_FLOAT_PRODUCTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QUERN_CPU_FLOAT_PRODUCTS_INL_H
#undef QUERN_CPU_FLOAT_PRODUCTS_INL_H
#else
#define QUERN_CPU_FLOAT_PRODUCTS_INL_H
#endif

#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quern::cpu::HWY_NAMESPACE {

// Memory to be read next, which a product prefetches as several streams at the pace of its own reads.
struct Lookahead {
  static constexpr size_t kStreams = kPanelTiles;

  const std::byte* streams[kStreams];

  template <size_t kStepBytes>
  HWY_INLINE void fetch(size_t step) const {
    prefetch<kStepBytes>(streams[step % kStreams] + step / kStreams * kStepBytes);
  }

  HWY_INLINE void pass(size_t bytes) {
    for (const std::byte*& stream : streams) stream += bytes / kStreams;
  }
};

// sums += left right, with each sum taken in order of depth
template <class Stored>
struct FloatProduct {
  Strided<const float> left;    // rows x depth
  Strided<const Stored> right;  // depth x columns
  ptrdiff_t vector_stride;      // from one vector of a row of `right` to the next
  Strided<float> sums;          // rows x columns
  int rows, depth, vectors;
  Lookahead* lookahead;
};

template <int kRows, int kVectors, class Stored>
HWY_INLINE void multiply_float_block(const FloatProduct<Stored>& product, int row, int vector) {
  constexpr int kCount = kRows * kVectors;
  constexpr size_t kStepBytes = kVectors * kLanes * sizeof(Stored);
  const Strided<const float> left = product.left.from(row, 0);
  const Strided<const Stored> right = product.right.from(0, vector * product.vector_stride);
  const Strided<float> sums = product.sums.from(row, vector * kLanes);
  Floats totals[kCount];
  HWY_UNROLL(24)
  for (int i = 0; i < kCount; ++i) totals[i] = load_floats(sums.row(i / kVectors) + i % kVectors * kLanes);
  // Only the first rows read `right` from memory.
  const bool is_first = row == 0;
  for (ptrdiff_t k = 0; k < product.depth; ++k) {
    if (is_first) product.lookahead->template fetch<kStepBytes>(k);
    HWY_UNROLL(24)
    for (int i = 0; i < kCount; ++i) {
      // The shorter side of the block stays in registers while the other passes through.
      const int r = kRows < kVectors ? i % kRows : i / kVectors;
      const int v = kRows < kVectors ? i / kRows : i % kVectors;
      Floats& total = totals[r * kVectors + v];
      total =
          hn::MulAdd(hn::Set(kFloats, left.row(r)[k]), load_floats(right.row(k) + v * product.vector_stride), total);
    }
  }
  if (is_first) product.lookahead->pass(product.depth * kStepBytes);
  HWY_UNROLL(24)
  for (int i = 0; i < kCount; ++i) hn::StoreU(totals[i], kFloats, sums.row(i / kVectors) + i % kVectors * kLanes);
}

template <class Stored, int kRows = 6>
HWY_NOINLINE void multiply_floats(const FloatProduct<Stored>& product, int row = 0) {
  constexpr int kVectors = kManyRegisters || kRows <= 3 ? 4 : 2;
  for (; row + kRows <= product.rows; row += kRows) {
    int vector = 0;
    for (; vector + kVectors <= product.vectors; vector += kVectors) {
      multiply_float_block<kRows, kVectors>(product, row, vector);
    }
    for (; vector < product.vectors; ++vector) multiply_float_block<kRows, 1>(product, row, vector);
  }
  if constexpr (kRows > 1) {
    if (row < product.rows) multiply_floats<Stored, kRows == 6 ? 4 : kRows - 1>(product, row);
  }
}

}  // namespace quern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
