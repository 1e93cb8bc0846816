#pragma once

#include <map>
#include <vector>

#include "backends/cpu/projector.h"
#include "backends/cpu/row_groups.h"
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
    size_t row;  // among the groups
  };
  using Group = RowGroups::Group;
  using Inputs = RowGroups::Inputs;
  struct Scratch {
    Buffer keys, sums, factors;
  };

  Rows route(const ExpertStep& step, Rows stream);
  Rows expand(std::span<const Expert> experts, Activation activation, Rows normalized);
  Rows contract(std::span<const Expert> experts, Rows hidden);

  std::span<Pick> picks_of(int64_t token) { return std::span(picks_).subspan(token * used_, used_); }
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
  RowGroups groups_;
  RowBuffer normalized_, scores_, hidden_, outputs_;
  Buffer inputs_, other_inputs_;
  std::vector<Scratch> scratch_;  // for each thread
};

}  // namespace quern::cpu
