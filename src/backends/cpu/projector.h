#pragma once

#include <array>
#include <initializer_list>

#include "backends/cpu/rows.h"
#include "backends/cpu/rows/row_kernels.h"
#include "backends/cpu/weights.h"

namespace quern::cpu {

// Applies a plan's projections to rows, with the norm before and the activation or sum after.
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

  Projector(const Weights& weights, Target target, ThreadPool& pool);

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
    Strided<std::byte> inputs;

    [[nodiscard]] Strided<std::byte> inputs_from(size_t token) const { return matrix->from_token(inputs, token); }
  };
  // One panel times some of the tokens.
  struct Task {
    int64_t panel;
    size_t first_token, tokens;
  };
  struct Scratch {
    Buffer normalized, sums, factors;
  };

  void prepare(const Input& input, std::span<const Projection* const> projections);
  template <class Body>
  void for_each_task(int64_t panels, const Body& body);
  static std::span<float> multiply(const Operand& operand, const Task& task, Buffer& sums);
  void deliver(std::span<const float> sums, const Operand& operand, const Task& task, Rows rows, bool add) const;

  const Weights& weights_;
  const Kernels& kernels_;
  const RowKernels& row_kernels_;
  ThreadPool& pool_;
  size_t tokens_ = 0;
  std::array<Operand, kMaxOperands> operands_{};
  std::array<Buffer, kMaxOperands> coded_inputs_;
  std::vector<Scratch> scratch_;  // for each thread
};

}  // namespace quern::cpu
