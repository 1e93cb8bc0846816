#include "backends/cpu/projector.h"

#include <algorithm>

namespace quern::cpu {

Projector::Projector(const Weights& weights, Target target, ThreadPool& pool)
    : weights_(weights),
      kernels_(kernels_for(target)),
      row_kernels_(row_kernels_for(target)),
      pool_(pool),
      scratch_(pool.threads()) {}

template <class Body>
void Projector::for_each_task(int64_t panels, const Body& body) {
  const size_t part_tokens = tokens_for_each_task(tokens_, panels, pool_);
  const auto parts = static_cast<int64_t>(divide_up(tokens_, part_tokens));
  pool_.for_each(panels * parts, [&](int64_t index, int thread) {
    const size_t first_token = index % parts * part_tokens;
    body(Task{index / parts, first_token, std::min(part_tokens, tokens_ - first_token)}, scratch_[thread]);
  });
}

void Projector::project(const Input& input, std::initializer_list<Output> outputs) {
  if (input.rows.empty()) return;
  std::array<const Projection*, kMaxOperands> projections{};
  size_t count = 0;
  for (const Output& output : outputs) projections.at(count++) = &output.projection;
  prepare(input, std::span(projections).first(count));

  int64_t panels = 0;
  for (size_t i = 0; i < count; ++i) panels += operands_[i].matrix->panels();
  for_each_task(panels, [&](Task task, Scratch& scratch) {
    const Operand* operand = operands_.data();
    const Output* output = outputs.begin();
    for (; task.panel >= operand->matrix->panels(); ++operand, ++output) task.panel -= operand->matrix->panels();
    deliver(multiply(*operand, task, scratch.sums), *operand, task, output->rows, output->add);
  });
}

void Projector::expand(Rows stream, const FeedForwardStep& step, Rows hidden) {
  if (stream.empty()) return;
  const std::array projections{step.gate ? &*step.gate : &step.up, &step.up};
  prepare({stream, &step.norm}, std::span(projections).first(step.gate ? 2 : 1));

  for_each_task(operands_[0].matrix->panels(), [&](const Task& task, Scratch& scratch) {
    const std::span sums = multiply(operands_[0], task, scratch.sums);
    row_kernels_.activate(step.activation, sums,
                          step.gate ? multiply(operands_[1], task, scratch.factors).data() : nullptr);
    deliver(sums, operands_[0], task, hidden, false);
  });
}

// Fills operands_. Projections whose formats read the same coding share their inputs.
void Projector::prepare(const Input& input, std::span<const Projection* const> projections) {
  tokens_ = input.rows.size();
  const auto columns = static_cast<size_t>(projections[0]->weights.columns);
  std::array<const Operand*, kMaxOperands> distinct{};
  size_t codings = 0;
  for (size_t i = 0; i < projections.size(); ++i) {
    const PackedMatrix& matrix = weights_[projections[i]->weights];
    const InputCoding& coding = matrix.kernels.coding;
    size_t slot = 0;
    while (slot < codings && distinct[slot]->matrix->kernels.coding != coding) ++slot;
    if (slot == codings) distinct[codings++] = &operands_[i];
    auto* inputs = coded_inputs_[slot].reserve<std::byte>(tokens_ * matrix.input_bytes());
    operands_[i] = {&matrix, projections[i]->bias, matrix.inputs_at(inputs, tokens_)};
  }

  pool_.for_each(std::ssize(input.rows), [&](int64_t token, int thread) {
    float* row = input.rows[token];
    if (input.norm != nullptr) {
      row = scratch_[thread].normalized.reserve<float>(columns);
      row_kernels_.normalize(*input.norm, input.rows[token], row);
    }
    for (const Operand* operand : std::span(distinct).first(codings)) {
      operand->matrix->kernels.coding.encode({row, columns}, operand->inputs_from(token));
    }
  });
}

std::span<float> Projector::multiply(const Operand& operand, const Task& task, Buffer& sums) {
  const std::span bias = operand.bias.subspan(operand.bias.empty() ? 0 : task.panel * operand.matrix->panel_rows());
  return operand.matrix->multiply(task.panel, bias, operand.inputs_from(task.first_token), task.tokens, sums);
}

void Projector::deliver(std::span<const float> sums, const Operand& operand, const Task& task, Rows rows,
                        bool add) const {
  const int64_t first = task.panel * kernels_.panel_rows;
  const int64_t count = std::min<int64_t>(operand.matrix->source.rows - first, kernels_.panel_rows);
  kernels_.deliver(sums.data(), rows.subspan(task.first_token, task.tokens), first, static_cast<int>(count), add);
}

}  // namespace quern::cpu
