// Gathers the rows that meet one matrix, so that a panel is read once for all of them.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "backends/cpu/packed_matrix.h"

namespace quern::cpu {

// Rows are numbered as they are added. Neighbours that have the same matrix form a group, up to a limit.
class RowGroups {
 public:
  struct Group {
    int64_t matrix;
    size_t first, size;
  };
  // Memory of input_bytes() for each row, in the coding that `matrix` reads.
  struct Inputs {
    const PackedMatrix* matrix;
    std::byte* memory;

    [[nodiscard]] Strided<std::byte> of(const Group& group) const {
      return matrix->inputs_at(memory + group.first * matrix->input_bytes(), group.size);
    }
  };

  // For about so many rows, and matrices of so many panels.
  void start(size_t rows, int64_t panels, const ThreadPool& pool) {
    group_rows_ = tokens_for_each_task(rows, panels, pool);
    clear();
  }

  void clear() {
    groups_.clear();
    group_of_row_.clear();
  }

  [[nodiscard]] size_t rows() const { return group_of_row_.size(); }

  [[nodiscard]] bool would_join(int64_t matrix) const {
    return !groups_.empty() && groups_.back().matrix == matrix && groups_.back().size < group_rows_;
  }

  // Returns the row's number.
  size_t add(int64_t matrix) {
    if (!would_join(matrix)) groups_.push_back({matrix, rows(), 0});
    ++groups_.back().size;
    group_of_row_.push_back(groups_.size() - 1);
    return rows() - 1;
  }

  [[nodiscard]] Inputs reserve_inputs(const PackedMatrix& matrix, Buffer& memory) const {
    return {&matrix, memory.reserve<std::byte>(rows() * matrix.input_bytes())};
  }

  [[nodiscard]] Strided<std::byte> input_of(size_t row, const Inputs& inputs) const {
    const Group& group = groups_[group_of_row_[row]];
    return inputs.matrix->from_token(inputs.of(group), row - group.first);
  }

  // One parallel loop of body(group, panel, thread).
  template <class Body>
  void for_each_panel(int64_t panels, ThreadPool& pool, const Body& body) const {
    pool.for_each(std::ssize(groups_) * panels,
                  [&](int64_t task, int thread) { body(groups_[task / panels], task % panels, thread); });
  }

 private:
  size_t group_rows_ = 0;
  std::vector<Group> groups_;
  std::vector<size_t> group_of_row_;
};

// Calls visit(expert, pick) for each pick below `picks`, with those of one expert together.
template <class ExpertOf, class Visit>
void for_each_pick_by_expert(int64_t picks, const ExpertOf& expert_of, const Visit& visit) {
  std::vector<std::pair<int64_t, int64_t>> order(picks);
  for (int64_t pick = 0; pick < picks; ++pick) order[pick] = {expert_of(pick), pick};
  std::ranges::sort(order);
  for (const auto& [expert, pick] : order) visit(expert, pick);
}

}  // namespace quern::cpu
