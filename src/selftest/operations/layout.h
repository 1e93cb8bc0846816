// Where a test puts a tensor's elements.
#pragma once

#include "selftest/operations/random.h"

namespace quern::test {

enum class Style {
  kDense,    // what the fastest paths want
  kAligned,  // dense rows at multiples of 16 bytes, with gaps and in any order
  kAny,      // permuted, padded, stepped, reversed, broadcast and misaligned
  kFar,      // dense, but a first dimension of 2 has a stride past 2^31 elements
};

// In bytes. The allocation has guard bytes at both ends.
struct Layout {
  Extents strides{};
  int64_t origin = 0;
  int64_t bytes = 0;
};

struct Element {
  int bytes, alignment;
};

// The first `may_broadcast` dimensions may get strides of 0.
Layout lay_out(Random& random, Style style, const Shape& shape, Element element, int may_broadcast);

// Calls visit(i, offset) for each element, where i counts them in the order of a dense tensor.
template <class Visit>
void for_each_element(const Shape& shape, const Layout& layout, Visit visit) {
  Extents sizes = {1, 1, 1, 1}, strides{};
  for (int i = 0; i < shape.rank; ++i) {
    sizes[kMaxRank - shape.rank + i] = shape[i];
    strides[kMaxRank - shape.rank + i] = layout.strides[i];
  }
  int64_t i = 0;
  for (int64_t a = 0; a < sizes[0]; ++a) {
    for (int64_t b = 0; b < sizes[1]; ++b) {
      for (int64_t c = 0; c < sizes[2]; ++c) {
        const int64_t row = layout.origin + a * strides[0] + b * strides[1] + c * strides[2];
        for (int64_t d = 0; d < sizes[3]; ++d) visit(i++, row + d * strides[3]);
      }
    }
  }
}

// Which element of `narrow` broadcasts to element i of `shape`.
int64_t broadcast_source(const Shape& narrow, const Shape& shape, int64_t i);
// The shape with another last dimension, and without its last.
Shape with_columns(Shape shape, int64_t columns);
Shape without_columns(const Shape& shape);
inline int64_t columns_of(const Shape& shape) { return shape[shape.rank - 1]; }
Tensor slice(Tensor tensor, int dimension, int64_t first, int64_t count);

}  // namespace quern::test
