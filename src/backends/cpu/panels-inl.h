// What the products of all formats share.
#if defined(QUERN_CPU_PANELS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QUERN_CPU_PANELS_INL_H
#undef QUERN_CPU_PANELS_INL_H
#else
#define QUERN_CPU_PANELS_INL_H
#endif

#include <algorithm>
#include <array>

#include "backends/cpu/kernels.h"
#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quern::cpu::HWY_NAMESPACE {

constexpr ptrdiff_t kPanelRows = kPanelTiles * kLanes;

// The width of the chunk that starts at `column`. A row's last may be short.
HWY_INLINE int chunk_columns(int64_t column, int64_t columns) {
  return static_cast<int>(std::min<int64_t>(columns - column, kChunkColumns));
}

// Where each row of a tile starts in the file.
inline std::array<const std::byte*, kLanes> source_rows(const SourceMatrix& matrix, int64_t first_row) {
  std::array<const std::byte*, kLanes> rows{};
  for (int lane = 0; lane < kLanes; ++lane) {
    rows[lane] = matrix.data + std::min(first_row + lane, matrix.rows - 1) * matrix.row_stride;
  }
  return rows;
}

// A tile's rows are too many and too short for the processor's prefetcher, so each read fetches its like in the next
// tile.
HWY_INLINE void prefetch_next_tile(const SourceMatrix& matrix, const std::byte* piece, ptrdiff_t bytes) {
  constexpr ptrdiff_t kMostBytes = 512;
  for (ptrdiff_t offset = 0; offset < std::min(bytes, kMostBytes); offset += 64) {
    hwy::Prefetch(piece + kLanes * matrix.row_stride + offset);
  }
}

HWY_INLINE void clear_sums(const PanelProduct& product) {
  std::fill_n(product.sums, product.tokens * kPanelRows, 0.0F);
}

// This comes last, or a large bias would make every small term round coarsely.
inline HWY_NOINLINE void add_bias(const PanelProduct& product) {
  for (size_t row = 0; row < std::min<size_t>(kPanelRows, product.bias.size()); row += kLanes) {
    const Floats bias = load_up_to(&product.bias[row], product.bias.size() - row);
    for (int token = 0; token < product.tokens; ++token) {
      float* sums = product.sums + token * kPanelRows + row;
      hn::StoreU(hn::Add(load_floats(sums), bias), kFloats, sums);
    }
  }
}

inline void deliver(const float* sums, std::span<float* const> outputs, int64_t first, int count, bool add) {
  for (float* output : outputs) {
    for (int i = 0; i < count; i += kLanes) {
      float* target = output + first + i;
      const Floats sum = load_floats(sums + i);
      store_up_to(add ? hn::Add(load_up_to(target, count - i), sum) : sum, target, count - i);
    }
    sums += kPanelRows;
  }
}

}  // namespace quern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
