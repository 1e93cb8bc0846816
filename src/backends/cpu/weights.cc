#include "backends/cpu/weights.h"

#include <algorithm>

namespace quern::cpu {
namespace {

// In the order of their use, so that the prefetch past the end of one starts on the next.
std::vector<Matrix> matrices_of(const Plan& plan) {
  std::vector<Matrix> matrices;
  for (const Step& step : plan.steps) {
    if (const auto* attention = std::get_if<AttentionStep>(&step)) {
      matrices.insert(matrices.end(), {attention->query.weights, attention->key.weights, attention->value.weights,
                                       attention->output.weights});
    } else {
      const auto& feed_forward = std::get<FeedForwardStep>(step);
      if (feed_forward.gate) matrices.push_back(feed_forward.gate->weights);
      matrices.insert(matrices.end(), {feed_forward.up.weights, feed_forward.down.weights});
    }
  }
  matrices.insert(matrices.end(), {plan.output.weights, plan.token_embedding});
  if (plan.position_embedding) matrices.push_back(*plan.position_embedding);
  return matrices;
}

// Goes by slices, so that little of the file is resident beside its copy.
void pack(const Matrix& source, const PackedMatrix& target, const MappedFiles& files, ThreadPool& pool) {
  constexpr size_t kSliceBytesPerThread = size_t{4} << 20;
  const auto slice = static_cast<int64_t>(divide_up(kSliceBytesPerThread, target.panel_bytes)) * pool.threads();
  for (int64_t first = 0; first < target.panels(); first += slice) {
    const int64_t count = std::min(slice, target.panels() - first);
    pool.for_each(count, [&](int64_t panel, int /*thread*/) {
      target.kernels.pack(source, (first + panel) * target.panel_rows, target.panel(first + panel));
    });
    const int64_t end_row = std::min(source.rows, (first + count) * target.panel_rows);
    files.release({source.row(first * target.panel_rows), source.row(end_row)});
  }
}

}  // namespace

Weights::Weights(const Plan& plan, const Kernels& kernels, ThreadPool& pool) {
  struct Placement {
    Matrix source;
    size_t start;
  };
  std::vector<Placement> placements;
  size_t bytes = 0;
  for (const Matrix& source : matrices_of(plan)) {
    const FormatKernels format = kernels.for_format(source.format);
    const size_t blocks = source.columns / format_info(source.format).block_weights;
    const PackedMatrix packed{format, source.rows, static_cast<int>(source.columns), kernels.panel_rows,
                              blocks * format.block_bytes};
    if (!matrices_.emplace(key_of(source), packed).second) continue;
    placements.push_back({source, bytes});
    bytes += round_up(packed.panels() * packed.panel_bytes, kMaxLanes * sizeof(float));
  }

  auto* memory = memory_.reserve<std::byte>(bytes + kPrefetchBytes);
  const MappedFiles files;
  for (const auto& [source, start] : placements) {
    PackedMatrix& target = matrices_.at(key_of(source));
    target.data = memory + start;
    pack(source, target, files, pool);
  }
}

}  // namespace quern::cpu
