#pragma once

#include <map>
#include <vector>

#include "backends/cpu/projector.h"
#include "backends/rank.h"

namespace quern::cpu {

// Runs a plan's mixtures of experts. A pick is one token's use of one expert, and an expert's picks are multiplied
// together.
class Experts {
 public:
  Experts(const Plan& plan, const Weights& weights, Projector& projector, Target target, ThreadPool& pool);

  // Adds the step's result to the stream. The step is one of the plan's.
  void run(const ExpertStep& step, Rows stream);

 private:
  struct Expert {
    const PackedMatrix *gate, *up, *down;
  };
  struct Pick {
    uint32_t expert;
    float weight;
    size_t group, row;  // rows are in order of experts
  };
  // Rows of one expert that meet a panel in one task.
  struct Group {
    const Expert* expert;
    size_t first, size;
  };
  // The picks' inputs, in the coding that all experts' matrices of one role read.
  struct Inputs {
    const PackedMatrix* matrix;
    std::byte* memory;

    [[nodiscard]] Strided<std::byte> of(const Group& group) const {
      return matrix->inputs_at(memory + group.first * matrix->input_bytes(), group.size);
    }
  };
  struct Scratch {
    Buffer keys, sums, factors;
  };

  Rows route(const ExpertStep& step, Rows stream);
  void sort_into_groups(std::span<const Expert> experts);
  Rows expand(Activation activation, Rows normalized);
  Rows contract(Rows hidden);

  std::span<Pick> picks_of(int64_t token) { return std::span(picks_).subspan(token * used_, used_); }
  Inputs reserve_inputs(const PackedMatrix& matrix, Buffer& memory) const;
  [[nodiscard]] Strided<std::byte> input_of(const Pick& pick, const Inputs& inputs) const;
  void encode_for_all(std::span<const Pick> picks, const float* row, const Inputs& inputs) const;
  template <class Multiply>
  Rows multiply_groups(const PackedMatrix& shape, RowBuffer& results, const Multiply& multiply);

  std::map<const ExpertStep*, std::vector<Expert>> experts_;
  Projector& projector_;
  const Kernels& kernels_;
  const RowKernels& row_kernels_;
  ThreadPool& pool_;

  size_t used_ = 0;
  std::vector<Pick> picks_;  // [token][place among its experts]
  std::vector<Group> groups_;
  std::vector<size_t> counts_, open_groups_;  // for each expert
  RowBuffer normalized_, scores_, hidden_, outputs_;
  Buffer inputs_, other_inputs_;
  std::vector<Scratch> scratch_;  // for each thread
};

}  // namespace quern::cpu
