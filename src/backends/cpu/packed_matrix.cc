#include "backends/cpu/packed_matrix.h"

namespace quern::cpu {
namespace {

// For a matrix that has no place.
Panel pack_for_now(const PackedMatrix& matrix, int64_t first_tile, int64_t tiles) {
  thread_local Buffer memory;
  const Panel panel{memory.reserve<std::byte>(tiles * matrix.tile_bytes), static_cast<ptrdiff_t>(matrix.tile_bytes)};
  for (int64_t tile = 0; tile < tiles; ++tile) {
    matrix.kernels.pack_tile(matrix.source, (first_tile + tile) * matrix.tile_rows, panel.row(tile));
  }
  return panel;
}

}  // namespace

PackedMatrix::PackedMatrix(const SourceMatrix& matrix, const Kernels& target_kernels)
    : source(matrix),
      kernels(target_kernels.for_format(matrix.format)),
      tile_rows(target_kernels.tile_rows),
      tile_bytes(
          round_up(matrix.columns / format_info(matrix.format).block_weights * kernels.block_bytes, kCacheLine)) {}

Panel PackedMatrix::panel(int64_t index) const {
  return has_place() ? first_panel.from(0, index * panel_stride)
                     : pack_for_now(*this, index * kPanelTiles, kPanelTiles);
}

void PackedMatrix::pack_tile(int64_t index) const {
  kernels.pack_tile(source, index * tile_rows, panel(index / kPanelTiles).row(index % kPanelTiles));
}

void PackedMatrix::read_row(int64_t row, float* weights) const {
  const int64_t index = row / tile_rows;
  const std::byte* tile =
      has_place() ? panel(index / kPanelTiles).row(index % kPanelTiles) : pack_for_now(*this, index, 1).data;
  kernels.read_row(tile, static_cast<int>(row % tile_rows), std::span(weights, source.columns));
}

std::span<float> PackedMatrix::multiply(int64_t index, std::span<const float> bias, Strided<std::byte> inputs,
                                        size_t tokens, Buffer& sums) const {
  const std::span result(sums.reserve<float>(tokens * panel_rows()), tokens * panel_rows());
  kernels.multiply({.panel = panel(index),
                    .columns = source.columns,
                    .bias = bias,
                    .inputs = inputs,
                    .tokens = static_cast<int>(tokens),
                    .sums = result.data()});
  return result;
}

Panel reserve_strips(Buffer& memory, size_t strip_bytes) {
  // Long strips start evenly spread over the sets of the first-level cache.
  constexpr size_t kCacheWay = 4096;
  if (strip_bytes >= 128 * kCacheWay) strip_bytes = round_up(strip_bytes, kCacheWay) + kCacheWay / kPanelTiles;
  return {memory.reserve<std::byte>(std::max(kPanelTiles * strip_bytes, kCacheLine)),
          static_cast<ptrdiff_t>(strip_bytes)};
}

size_t tokens_for_each_task(size_t tokens, int64_t panels, const ThreadPool& pool) {
  // Enough to repay unpacking a panel, and a multiple of what the kernels take at a time.
  constexpr size_t kTokenUnit = 48;
  const size_t parts = divide_up(pool.tasks_to_balance(), panels);
  return std::min<size_t>(round_up(divide_up(tokens, parts), kTokenUnit), kMaxProductTokens);
}

}  // namespace quern::cpu
