#include "backends/cpu/experts.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "backends/expert_matrices.h"

namespace quern::cpu {

Experts::Experts(const Plan& plan, const Weights& weights, Projector& projector, Target target, ThreadPool& pool)
    : projector_(projector),
      kernels_(kernels_for(target)),
      row_kernels_(row_kernels_for(target)),
      pool_(pool),
      scratch_(pool.threads()) {
  for (const Step& any : plan.steps) {
    const auto* step = std::get_if<ExpertStep>(&any);
    for (int expert = 0; step != nullptr && expert < step->experts(); ++expert) {
      const auto [gate, up, down] = expert_matrices(*step, expert);
      experts_[step].push_back({&weights[gate], &weights[up], &weights[down]});
    }
  }
}

// What lies between the products is a loop over tokens, so that a lone token does it on the calling thread.
void Experts::run(const ExpertStep& step, Rows stream) {
  if (stream.empty()) return;
  const Rows normalized = route(step, stream);
  const std::span<const Expert> experts = experts_.at(&step);
  groups_.start(picks_.size(), experts[0].gate->panels(), pool_);
  for_each_pick_by_expert(
      std::ssize(picks_), [&](int64_t pick) { return picks_[pick].expert; },
      [&](int64_t expert, int64_t pick) { picks_[pick].row = groups_.add(expert); });
  const Rows outputs = contract(experts, expand(experts, step.activation, normalized));
  const size_t width = step.norm.gain.size();
  pool_.for_each(std::ssize(stream), [&](int64_t token, int /*thread*/) {
    float* row = stream[token];
    for (const Pick& pick : picks_of(token)) {
      std::transform(row, row + width, outputs[pick.row], row,
                     [weight = pick.weight](float sum, float output) { return sum + weight * output; });
    }
  });
}

// Gives each token its picks, in falling order of score, and returns the normalized stream.
Rows Experts::route(const ExpertStep& step, Rows stream) {
  const Rows normalized = normalized_.resize(stream.size(), step.norm.gain.size());
  const Rows scores = scores_.resize(stream.size(), step.experts());
  pool_.for_each(std::ssize(stream), [&](int64_t token, int /*thread*/) {
    row_kernels_.normalize(step.norm, stream[token], normalized[token]);
  });
  projector_.project({normalized}, {{step.router, scores}});

  used_ = step.used;
  picks_.resize(stream.size() * used_);
  pool_.for_each(std::ssize(stream), [&](int64_t token, int thread) {
    const float* score = scores[token];
    const std::span keys(scratch_[thread].keys.reserve<RankKey>(step.experts()), step.experts());
    for (uint32_t expert = 0; expert < keys.size(); ++expert) keys[expert] = key_of(rank_of(score[expert]), expert);
    // A NaN ranks highest, and so reaches every weight.
    std::partial_sort(keys.begin(), keys.begin() + step.used, keys.end(), std::greater());
    const std::span picks = picks_of(token);
    float total = 0;
    for (size_t i = 0; i < picks.size(); ++i) {
      const uint32_t expert = index_of(keys[i]);
      picks[i] = {expert, std::exp(score[expert] - score[index_of(keys[0])])};
      total += picks[i].weight;
    }
    for (Pick& pick : picks) pick.weight /= total;
  });
  return normalized;
}

// One parallel loop over the panels of all groups. Returns a row for each pick.
template <class Multiply>
Rows Experts::multiply_groups(const PackedMatrix& shape, RowBuffer& results, const Multiply& multiply) {
  const Rows rows = results.resize(picks_.size(), shape.source.rows);
  groups_.for_each_panel(shape.panels(), pool_, [&](const Group& group, int64_t panel, int thread) {
    const int64_t first = panel * shape.panel_rows();
    const int64_t count = std::min<int64_t>(shape.source.rows - first, shape.panel_rows());
    kernels_.deliver(multiply(group, panel, scratch_[thread]).data(), rows.subspan(group.first, group.size), first,
                     static_cast<int>(count), false);
  });
  return rows;
}

Rows Experts::expand(std::span<const Expert> experts, Activation activation, Rows normalized) {
  const Expert& any = experts[0];
  const bool shares_inputs = any.gate->kernels.coding == any.up->kernels.coding;
  const Inputs gate_inputs = groups_.reserve_inputs(*any.gate, inputs_);
  const Inputs up_inputs = shares_inputs ? gate_inputs : groups_.reserve_inputs(*any.up, other_inputs_);
  pool_.for_each(std::ssize(normalized), [&](int64_t token, int /*thread*/) {
    encode_for_all(picks_of(token), normalized[token], gate_inputs);
    if (!shares_inputs) encode_for_all(picks_of(token), normalized[token], up_inputs);
  });
  return multiply_groups(*any.gate, hidden_, [&](const Group& group, int64_t panel, Scratch& scratch) {
    const Expert& expert = experts[group.matrix];
    const std::span sums = expert.gate->multiply(panel, {}, gate_inputs.of(group), group.size, scratch.sums);
    const std::span factors = expert.up->multiply(panel, {}, up_inputs.of(group), group.size, scratch.factors);
    row_kernels_.activate(activation, sums, factors.data());
    return sums;
  });
}

Rows Experts::contract(std::span<const Expert> experts, Rows hidden) {
  const PackedMatrix& any = *experts[0].down;
  const Inputs inputs = groups_.reserve_inputs(any, inputs_);
  pool_.for_each(static_cast<int64_t>(picks_.size() / used_), [&](int64_t token, int /*thread*/) {
    for (const Pick& pick : picks_of(token)) encode_for_all({&pick, 1}, hidden[pick.row], inputs);
  });
  return multiply_groups(any, outputs_, [&](const Group& group, int64_t panel, Scratch& scratch) {
    return experts[group.matrix].down->multiply(panel, {}, inputs.of(group), group.size, scratch.sums);
  });
}

// The row is rounded once, and the other picks get copies.
void Experts::encode_for_all(std::span<const Pick> picks, const float* row, const Inputs& inputs) const {
  const InputCoding& coding = inputs.matrix->kernels.coding;
  const int64_t columns = inputs.matrix->source.columns;
  const Strided<std::byte> coded = groups_.input_of(picks.front().row, inputs);
  coding.encode(std::span(row, columns), coded);
  for (const Pick& pick : picks.subspan(1)) {
    const Strided<std::byte> copy = groups_.input_of(pick.row, inputs);
    for (int64_t chunk = 0; chunk < divide_up(columns, kChunkColumns); ++chunk) {
      std::copy_n(coded.row(chunk), coding.chunk_bytes, copy.row(chunk));
    }
  }
}

}  // namespace quern::cpu
