// The float formats, whose tiles are [column][row].
#if defined(QUERN_CPU_FLOAT_TILES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QUERN_CPU_FLOAT_TILES_INL_H
#undef QUERN_CPU_FLOAT_TILES_INL_H
#else
#define QUERN_CPU_FLOAT_TILES_INL_H
#endif

#include <algorithm>
#include <bit>
#include <cstring>

#include "backends/cpu/float_products-inl.h"
#include "backends/cpu/panels-inl.h"
#include "backends/cpu/tile_source-inl.h"
#include "formats/block.h"

HWY_BEFORE_NAMESPACE();
namespace quern::cpu::HWY_NAMESPACE {

inline void encode_floats(std::span<const float> input, Strided<std::byte> chunks) {
  for (size_t start = 0; start < input.size(); start += kChunkColumns) {
    std::copy_n(&input[start], std::min<size_t>(input.size() - start, kChunkColumns),
                reinterpret_cast<float*>(chunks.row(start / kChunkColumns)));
  }
}

template <class Stored>
void pack_float_tile(const SourceMatrix& matrix, int64_t first_row, std::byte* tile) {
  const auto rows = source_rows(matrix, first_row);
  const ptrdiff_t stride = matrix.block_stride;
  int64_t column = 0;
  if (stride == sizeof(Stored)) {
    constexpr int kRowWords = sizeof(RowChunk::codes) / sizeof(uint32_t);
    constexpr int kColumns = sizeof(RowChunk::codes) / sizeof(Stored);
    TileSource source;
    Words vectors[kRowWords];
    for (; column + kColumns <= matrix.columns; column += kColumns) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const std::byte* piece = rows[lane] + column * stride;
        prefetch_next_tile(matrix, piece, sizeof(RowChunk::codes));
        std::memcpy(source[lane].codes, piece, sizeof(RowChunk::codes));
      }
      transpose(source[0].codes, kRowWords, vectors);
      for (const Words& words : vectors) {
        store_narrow<hwy::UnsignedFromSize<sizeof(Stored)>>(words, tile);
        if constexpr (sizeof(Stored) == 2) store_narrow<uint16_t>(hn::ShiftRight<16>(words), tile + kVectorBytes / 2);
        tile += kVectorBytes;
      }
    }
  }
  for (const int64_t columns = matrix.columns; column < columns; ++column) {
    for (const std::byte* row : rows) {
      std::memcpy(tile, row + column * stride, sizeof(Stored));
      tile += sizeof(Stored);
    }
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
  clear_sums(product);
  const Strided<const Stored> weights{reinterpret_cast<const Stored*>(product.panel.data), kLanes};
  // With AVX2, floats stream a tenth faster at a short distance.
  constexpr size_t kAhead = HWY_TARGET == HWY_AVX2 ? 512 : kPrefetchBytes;
  Lookahead lookahead{};
  for (int tile = 0; tile < kPanelTiles; ++tile) lookahead.streams[tile] = product.panel.row(tile) + kAhead;
  for (int64_t column = 0; column < product.columns; column += kChunkColumns) {
    const auto* inputs = reinterpret_cast<const float*>(product.inputs.row(column / kChunkColumns));
    multiply_floats<Stored>({.left = {inputs, kChunkColumns},
                             .right = weights.from(column, 0),
                             .vector_stride = product.panel.stride / ptrdiff_t{sizeof(Stored)},
                             .sums = {product.sums, kPanelRows},
                             .rows = product.tokens,
                             .depth = chunk_columns(column, product.columns),
                             .vectors = kPanelTiles,
                             .lookahead = &lookahead});
  }
  add_bias(product);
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
