#include "backends/cpu/projector.h"

#include <algorithm>

namespace quern::cpu {

Projector::Projector(const Weights& weights, const Kernels& kernels, ThreadPool& pool)
    : weights_(weights), kernels_(kernels), pool_(pool), scratch_(pool.threads()) {}

void Projector::project(const Input& input, std::initializer_list<Output> outputs) {
  if (input.rows.empty()) return;
  std::array<const Projection*, kMaxOperands> projections{};
  size_t count = 0;
  for (const Output& output : outputs) projections.at(count++) = &output.projection;
  prepare(input, std::span(projections).first(count));

  int64_t panels = 0;
  for (size_t i = 0; i < count; ++i) panels += operands_[i].matrix->panels();
  pool_.for_each(panels, [&](int64_t panel, int thread) {
    const Operand* operand = operands_.data();
    const Output* output = outputs.begin();
    for (; panel >= operand->matrix->panels(); ++operand, ++output) panel -= operand->matrix->panels();
    deliver(multiply(*operand, panel, scratch_[thread].sums), *operand, panel, output->rows, output->add);
  });
}

void Projector::expand(Rows stream, const FeedForwardStep& step, Rows hidden) {
  if (stream.empty()) return;
  const std::array projections{step.gate ? &*step.gate : &step.up, &step.up};
  prepare({stream, &step.norm}, std::span(projections).first(step.gate ? 2 : 1));

  pool_.for_each(operands_[0].matrix->panels(), [&](int64_t panel, int thread) {
    Scratch& scratch = scratch_[thread];
    float* sums = multiply(operands_[0], panel, scratch.sums);
    const float* factors = step.gate ? multiply(operands_[1], panel, scratch.factors) : nullptr;
    kernels_.activate(step.activation, std::span(sums, stream.size() * kernels_.panel_rows), factors);
    deliver(sums, operands_[0], panel, hidden, false);
  });
}

// Fills operands_. Projections whose formats read the same coding share their inputs.
void Projector::prepare(const Input& input, std::span<const Projection* const> projections) {
  tokens_ = static_cast<int>(input.rows.size());
  const auto columns = static_cast<size_t>(projections[0]->weights.columns);
  std::array<InputCoding, kMaxOperands> codings{};
  size_t coding_count = 0;
  for (size_t i = 0; i < projections.size(); ++i) {
    const PackedMatrix& matrix = weights_[projections[i]->weights];
    const InputCoding& coding = matrix.kernels.coding;
    const size_t slot = std::find(codings.begin(), codings.begin() + coding_count, coding) - codings.begin();
    if (slot == coding_count) codings[coding_count++] = coding;
    const size_t bytes = divide_up(columns, kChunkColumns) * tokens_ * coding.chunk_bytes;
    operands_[i] = {&matrix, projections[i]->bias, coded_inputs_[slot].reserve<std::byte>(bytes)};
  }

  pool_.for_each(tokens_, [&](int64_t token, int thread) {
    float* row = input.rows[token];
    if (input.norm != nullptr) {
      row = scratch_[thread].normalized.reserve<float>(columns);
      kernels_.normalize(*input.norm, input.rows[token], row);
    }
    for (size_t slot = 0; slot < coding_count; ++slot) {
      codings[slot].encode({row, columns}, static_cast<int>(token), tokens_, coded_inputs_[slot].data<std::byte>());
    }
  });
}

float* Projector::multiply(const Operand& operand, int64_t panel, Buffer& sums) const {
  const size_t rows = kernels_.panel_rows;
  const auto bias = operand.bias.empty() ? operand.bias : operand.bias.subspan(panel * rows);
  const PanelProduct product{.panel = operand.matrix->panel(panel),
                             .columns = operand.matrix->columns,
                             .bias = bias,
                             .inputs = operand.inputs,
                             .tokens = tokens_,
                             .sums = sums.reserve<float>(tokens_ * rows)};
  operand.matrix->kernels.multiply(product);
  return product.sums;
}

void Projector::deliver(const float* sums, const Operand& operand, int64_t panel, Rows rows, bool add) const {
  const int64_t first = panel * kernels_.panel_rows;
  const int64_t count = std::min<int64_t>(operand.matrix->rows - first, kernels_.panel_rows);
  kernels_.deliver(sums, rows, first, static_cast<int>(count), add);
}

}  // namespace quern::cpu
