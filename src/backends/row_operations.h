// The stand-alone operations that work on each row or element alone, as a backend sees them.
//
// Arguments have been checked, and outputs aren't empty. Every tensor has four dimensions, with leading ones added, and
// an input that broadcasts has the full shape, with strides of 0.
#pragma once

#include "backends/arithmetic.h"
#include "backends/plan.h"
#include "quern/operations.h"

namespace quern {

struct ElementwiseCall {
  Arithmetic arithmetic;
  ConstTensor a, b;  // b has no data if there is one input
  float factor;      // for kScale
  Tensor out;
};

// scale * scores + mask + ALiBi, hidden after the query if causal, and then the softmax if asked for.
struct ScoresCall {
  ConstTensor scores;
  SoftmaxOptions options;
  bool is_causal, takes_softmax;
  Tensor out;
};

struct NormCall {
  NormKind kind;
  ConstTensor x;
  NormOptions options;  // gain and bias are [1, 1, 1, columns]
  Tensor out;
};

struct RopeCall {
  ConstTensor x;
  ConstTensor positions;  // [1, 1, batch, tokens]
  RopeOptions options;    // `rotated` and YaRN's magnitude are set; frequency factors are [1, 1, 1, pairs]
  Tensor out;
};

struct TopKCall {
  ConstTensor x;
  Tensor values, indexes;  // [..., k]; values has no data for argmax
};

class RowOperations {
 public:
  virtual ~RowOperations() = default;

  virtual void dequantize(const Blocks& blocks, const Tensor& out, Stream stream) const = 0;
  // The table is [1, 1, rows, columns], and ids is [1, a, b, c] for an output of [a, b, c, columns].
  virtual void get_rows(const Blocks& table, const ConstTensor& ids, const Tensor& out, Stream stream) const = 0;
  virtual void elementwise(const ElementwiseCall& call, Stream stream) const = 0;
  virtual void scores(const ScoresCall& call, Stream stream) const = 0;
  virtual void norm(const NormCall& call, Stream stream) const = 0;
  virtual void rope(const RopeCall& call, Stream stream) const = 0;
  // Tiles x where the output is larger.
  virtual void copy(const ConstTensor& x, const Tensor& out, Stream stream) const = 0;
  virtual void top_k(const TopKCall& call, Stream stream) const = 0;
};

}  // namespace quern
