// Products in float, for attention and for the float formats, whose tiles are [column][row].
#if defined(QUERN_CPU_FLOAT_PRODUCTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QUERN_CPU_FLOAT_PRODUCTS_INL_H
#undef QUERN_CPU_FLOAT_PRODUCTS_INL_H
#else
#define QUERN_CPU_FLOAT_PRODUCTS_INL_H
#endif

#include <algorithm>
#include <bit>
#include <cstring>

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

inline void encode_floats(std::span<const float> input, Strided<std::byte> chunks) {
  for (size_t start = 0; start < input.size(); start += kChunkColumns) {
    std::copy_n(&input[start], std::min<size_t>(input.size() - start, kChunkColumns),
                reinterpret_cast<float*>(chunks.row(start / kChunkColumns)));
  }
}

template <class Stored>
void pack_float_tile(const Matrix& matrix, int64_t first_row, std::byte* tile) {
  const auto rows = source_rows(matrix, first_row);
  const size_t row_bytes = matrix.row_bytes();
  for (size_t start = 0; start < row_bytes; start += sizeof(Stored), tile += kLanes * sizeof(Stored)) {
    for (int lane = 0; lane < kLanes; ++lane)
      std::memcpy(tile + lane * sizeof(Stored), rows[lane] + start, sizeof(Stored));
  }
}

template <class Stored>
void read_float_row(const std::byte* tile, int row, std::span<float> weights) {
  for (size_t column = 0; column < weights.size(); ++column) {
    weights[column] = hn::ExtractLane(load_floats(reinterpret_cast<const Stored*>(tile) + column * kLanes), row);
  }
}

template <class Stored>
void multiply_float_panel(const PanelProduct& product) {
  start_from_bias(product);
  const Strided<const Stored> weights{reinterpret_cast<const Stored*>(product.panel.data), kLanes};
  Lookahead lookahead{};
  for (int tile = 0; tile < kPanelTiles; ++tile) lookahead.streams[tile] = product.panel.row(tile) + kPrefetchBytes;
  for (int column = 0; column < product.columns; column += kChunkColumns) {
    const auto* inputs = reinterpret_cast<const float*>(product.inputs.row(column / kChunkColumns));
    multiply_floats<Stored>({.left = {inputs, kChunkColumns},
                             .right = weights.from(column, 0),
                             .vector_stride = product.panel.stride / ptrdiff_t{sizeof(Stored)},
                             .sums = {product.sums, kPanelRows},
                             .rows = product.tokens,
                             .depth = std::min(product.columns - column, kChunkColumns),
                             .vectors = kPanelTiles,
                             .lookahead = &lookahead});
  }
}

// A float format says how wide it is but not where its exponent ends, which shows in how it spells 1.
template <class Block>
FormatKernels float_kernels() {
  const auto kernels = []<class Stored>(std::type_identity<Stored>) -> FormatKernels {
    return {.coding = {kChunkColumns * sizeof(float), encode_floats},
            .block_bytes = kLanes * sizeof(Stored),
            .pack_tile = pack_float_tile<Stored>,
            .read_row = read_float_row<Stored>,
            .multiply = multiply_float_panel<Stored>};
  };
  if constexpr (sizeof(Block) == sizeof(float)) {
    return kernels(std::type_identity<float>());
  } else {
    constexpr Half kOne{0x3c00};
    return std::bit_cast<Block>(kOne).value() == 1 ? kernels(std::type_identity<Half>())
                                                   : kernels(std::type_identity<hwy::bfloat16_t>());
  }
}

}  // namespace quern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
