#include "backends/cpu/weights.h"

#include <algorithm>

#include "backends/expert_matrices.h"

namespace quern::cpu {
namespace {

// Matrices of one shape whose panels are used in turns.
using Interleaved = std::vector<Matrix>;

std::vector<Interleaved> matrices_in_order_of_use(const Plan& plan) {
  std::vector<Interleaved> matrices, experts;
  for (const Step& step : plan.steps) {
    if (const auto* attention = std::get_if<AttentionStep>(&step)) {
      for (const Projection* projection : {&attention->query, &attention->key, &attention->value, &attention->output}) {
        matrices.push_back({projection->weights});
      }
    } else if (const auto* mixture = std::get_if<ExpertStep>(&step)) {
      matrices.push_back({mixture->router.weights});
      for (int expert = 0; expert < mixture->experts(); ++expert) {
        const auto [gate, up, down] = expert_matrices(*mixture, expert);
        experts.insert(experts.end(), {Interleaved{gate, up}, Interleaved{down}});
      }
    } else {
      const auto& [norm, gate, up, down, activation] = std::get<FeedForwardStep>(step);
      matrices.push_back(gate ? Interleaved{gate->weights, up.weights} : Interleaved{up.weights});
      matrices.push_back({down.weights});
    }
  }
  matrices.push_back({plan.output.weights});
  // Where memory is short, what every token reads should get it first.
  matrices.insert(matrices.end(), experts.begin(), experts.end());
  matrices.push_back({plan.token_embedding});
  if (plan.position_embedding) matrices.push_back({*plan.position_embedding});
  return matrices;
}

struct Placement {
  Matrix source;
  PackedMatrix* target;
  size_t start;  // in each strip
};

// One loop over slices of all matrices. So threads work far apart, and two of them seldom clear the same huge page.
// A slice's part of the file is released at once, so that little of the file is resident beside its copy.
void pack(std::span<const Placement> placements, size_t bytes, ThreadPool& pool) {
  struct Slice {
    const Placement* placement;
    int64_t first_tile, end_tile;
  };
  const size_t slice_bytes = std::clamp<size_t>(bytes / 128 / pool.threads(), 1 << 16, 4 << 20);
  std::vector<Slice> slices;
  for (const Placement& placement : placements) {
    const int64_t tiles = placement.target->panels() * kPanelTiles;
    const auto step = static_cast<int64_t>(divide_up(slice_bytes, placement.target->tile_bytes));
    for (int64_t tile = 0; tile < tiles; tile += step)
      slices.push_back({&placement, tile, std::min(tile + step, tiles)});
  }

  const MappedFiles files;
  pool.for_each(std::ssize(slices), [&](int64_t index, int /*thread*/) {
    const Slice& slice = slices[index];
    const Matrix& source = slice.placement->source;
    const PackedMatrix& target = *slice.placement->target;
    for (int64_t tile = slice.first_tile; tile < slice.end_tile; ++tile) target.pack_tile(tile);
    const auto start_of = [&](int64_t tile) { return source.row(std::min(tile * target.tile_rows, source.rows)); };
    files.release({start_of(slice.first_tile), start_of(slice.end_tile)});
  });
}

}  // namespace

SourceMatrix source_of(const Matrix& matrix) {
  return {matrix.format,
          matrix.data,
          matrix.rows,
          matrix.columns,
          static_cast<ptrdiff_t>(matrix.row_bytes()),
          format_info(matrix.format).block_bytes};
}

Weights::Weights(const Plan& plan, const Kernels& kernels, size_t room, ThreadPool& pool) {
  std::vector<Placement> placements;
  size_t strip_bytes = 0;
  for (const Interleaved& sources : matrices_in_order_of_use(plan)) {
    const size_t first = placements.size();
    size_t panel_stride = 0;
    int64_t panels = 0;
    for (const Matrix& source : sources) {
      const auto [entry, is_new] = matrices_.emplace(key_of(source), PackedMatrix(source_of(source), kernels));
      PackedMatrix& matrix = entry->second;
      panels = matrix.panels();
      if (!is_new || kPanelTiles * (strip_bytes + panels * (panel_stride + matrix.tile_bytes)) > room) continue;
      placements.push_back({source, &matrix, strip_bytes + panel_stride});
      panel_stride += matrix.tile_bytes;
    }
    for (size_t i = first; i < placements.size(); ++i) placements[i].target->panel_stride = panel_stride;
    strip_bytes += panels * panel_stride;
  }

  const Panel strips = reserve_strips(memory_, strip_bytes);
  for (const Placement& placement : placements) placement.target->first_panel = strips.from(0, placement.start);
  pack(placements, kPanelTiles * strip_bytes, pool);
}

bool Weights::all_have_places() const {
  return std::ranges::all_of(matrices_, [](const auto& entry) { return entry.second.has_place(); });
}

}  // namespace quern::cpu
