#include "backends/cpu/weights.h"

#include <algorithm>

namespace quern::cpu {
namespace {

// Matrices of one shape whose panels are used in turns.
using Interleaved = std::vector<Matrix>;

std::vector<Interleaved> matrices_in_order_of_use(const Plan& plan) {
  std::vector<Interleaved> matrices;
  for (const Step& step : plan.steps) {
    if (const auto* attention = std::get_if<AttentionStep>(&step)) {
      for (const Projection* projection : {&attention->query, &attention->key, &attention->value, &attention->output}) {
        matrices.push_back({projection->weights});
      }
    } else {
      const auto& [norm, gate, up, down, activation] = std::get<FeedForwardStep>(step);
      matrices.push_back(gate ? Interleaved{gate->weights, up.weights} : Interleaved{up.weights});
      matrices.push_back({down.weights});
    }
  }
  matrices.push_back({plan.output.weights});
  matrices.push_back({plan.token_embedding});
  if (plan.position_embedding) matrices.push_back({*plan.position_embedding});
  return matrices;
}

PackedMatrix describe(const Matrix& source, const Kernels& kernels) {
  const FormatKernels format = kernels.for_format(source.format);
  const size_t blocks = source.columns / format_info(source.format).block_weights;
  return {format, source.rows, static_cast<int>(source.columns), kernels.tile_rows, blocks * format.block_bytes};
}

// Goes by slices, so that little of the file is resident beside its copy.
void pack(const Matrix& source, const PackedMatrix& target, const MappedFiles& files, ThreadPool& pool) {
  constexpr size_t kSliceBytesPerThread = size_t{4} << 20;
  const auto slice = static_cast<int64_t>(divide_up(kSliceBytesPerThread, target.tile_bytes)) * pool.threads();
  const int64_t tiles = target.panels() * kPanelTiles;
  const auto source_of = [&](int64_t tile) { return source.row(std::min(tile * target.tile_rows, source.rows)); };
  for (int64_t first = 0; first < tiles; first += slice) {
    const int64_t count = std::min(slice, tiles - first);
    pool.for_each(count, [&](int64_t tile, int /*thread*/) {
      target.kernels.pack_tile(source, (first + tile) * target.tile_rows, target.tile(first + tile));
    });
    files.release({source_of(first), source_of(first + count)});
  }
}

}  // namespace

Weights::Weights(const Plan& plan, const Kernels& kernels, ThreadPool& pool) {
  struct Placement {
    Matrix source;
    PackedMatrix* target;
    size_t start;  // in each strip
  };
  std::vector<Placement> placements;
  size_t strip_bytes = 0;
  for (const Interleaved& sources : matrices_in_order_of_use(plan)) {
    const size_t first = placements.size();
    size_t panel_stride = 0;
    for (const Matrix& source : sources) {
      const auto [entry, is_new] = matrices_.emplace(key_of(source), describe(source, kernels));
      if (!is_new) continue;
      placements.push_back({source, &entry->second, strip_bytes + panel_stride});
      panel_stride += round_up(entry->second.tile_bytes, kCacheLine);
    }
    for (size_t i = first; i < placements.size(); ++i) placements[i].target->panel_stride = panel_stride;
    strip_bytes += (*this)[sources.front()].panels() * panel_stride;
  }

  // The strips start evenly spread over the sets of the first-level cache.
  constexpr size_t kCacheWay = 4096;
  strip_bytes = round_up(strip_bytes + kPrefetchBytes, kCacheWay) + kCacheWay / kPanelTiles;
  auto* memory = memory_.reserve<std::byte>(kPanelTiles * strip_bytes);
  const MappedFiles files;
  for (const auto& [source, target, start] : placements) {
    target->first_panel = {memory + start, static_cast<ptrdiff_t>(strip_bytes)};
    pack(source, *target, files, pool);
  }
}

}  // namespace quern::cpu
