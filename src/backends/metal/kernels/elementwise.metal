// Arithmetic and copies.
#pragma once

#include "backends/metal/kernels/activations.metal"
#include "backends/metal/kernels/views.metal"

namespace quern {
namespace msl {

struct Step {
  Row out, a, b;
  long column;
};

// A thread's steps lie a group apart, so that neighbouring lanes touch neighbouring memory.
inline long step_number(Thread self, int turn) {
  return (long(self.group) * kThreadFours + turn) * self.threads + self.index();
}

inline Step step_of(constant Walk& walk, long number) {
  const long four = walk.axes > 1 ? take(number, walk.sizes[0]) : number;
  long out = 0, a = 0, b = 0;
  for (int axis = 1; axis < walk.axes; ++axis) {
    const long index = axis + 1 < walk.axes ? take(number, walk.sizes[axis]) : number;
    out += index * walk.out_strides[axis];
    a += index * walk.a_strides[axis];
    b += index * walk.b_strides[axis];
  }
  return {row_from(walk.out, out, walk.columns), row_from(walk.a, a, walk.columns), row_from(walk.b, b, walk.columns),
          4 * four};
}

inline float4 compute(Arithmetic arithmetic, float4 a, float4 b) {
  switch (arithmetic) {
    case Arithmetic::kAdd:
      return a + b;
    case Arithmetic::kDivide:
      return a / b;
    case Arithmetic::kSilu:
      return silu(a);
    case Arithmetic::kGelu:
      return gelu(a);
    case Arithmetic::kGatedSilu:
      return silu(a) * b;
    case Arithmetic::kGatedGelu:
      return gelu(a) * b;
    default:
      return a * b;
  }
}

inline void elementwise(constant ElementwiseArguments& call, Thread self) {
  for (int turn = 0; turn < kThreadFours && step_number(self, turn) < call.walk.steps; ++turn) {
    const Step at = step_of(call.walk, step_number(self, turn));
    const float4 b = call.walk.b.data != nullptr ? load(at.b, at.column) : float4(call.factor);
    store(at.out, at.column, compute(call.arithmetic, load(at.a, at.column), b));
  }
}

inline void copy(constant Walk& walk, Thread self) {
  for (int turn = 0; turn < kThreadFours && step_number(self, turn) < walk.steps; ++turn) {
    const Step at = step_of(walk, step_number(self, turn));
    const uint4 bits = load_bits(at.a, at.column);
    store_bits(at.out, at.column, at.a.type == at.out.type ? bits : bits_of(at.out.type, numbers_of(at.a.type, bits)));
  }
}

}  // namespace msl
}  // namespace quern

QUERN_KERNEL(elementwise, ElementwiseArguments)
QUERN_KERNEL(copy, Walk)
