#pragma once

#include <array>
#include <initializer_list>

#include "backends/cpu/rows.h"
#include "backends/cpu/weights.h"

namespace quern::cpu {

// Applies a plan's projections to rows, a panel to a task, with the norm before and the activation or sum after.
class Projector {
 public:
  struct Input {
    Rows rows;
    const Norm* norm = nullptr;
  };
  struct Output {
    const Projection& projection;
    Rows rows;
    bool add = false;
  };

  Projector(const Weights& weights, const Kernels& kernels, ThreadPool& pool);

  // Up to three projections of one input.
  void project(const Input& input, std::initializer_list<Output> outputs);
  // The input of the step's down projection.
  void expand(Rows stream, const FeedForwardStep& step, Rows hidden);

 private:
  static constexpr size_t kMaxOperands = 3;

  // A projection with its input in the coding that its format reads.
  struct Operand {
    const PackedMatrix* matrix;
    std::span<const float> bias;
    std::byte* inputs;
  };
  struct Scratch {
    Buffer normalized, sums, factors;
  };

  void prepare(const Input& input, std::span<const Projection* const> projections);
  float* multiply(const Operand& operand, int64_t panel, Buffer& sums) const;
  void deliver(const float* sums, const Operand& operand, int64_t panel, Rows rows, bool add) const;

  const Weights& weights_;
  const Kernels& kernels_;
  ThreadPool& pool_;
  int tokens_ = 0;
  std::array<Operand, kMaxOperands> operands_{};
  std::array<Buffer, kMaxOperands> coded_inputs_;
  std::vector<Scratch> scratch_;  // for each thread
};

}  // namespace quern::cpu
