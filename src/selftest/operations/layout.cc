#include "selftest/operations/layout.h"

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <vector>

namespace quern::test {
namespace {

constexpr int64_t kGuardBytes = 1024;
constexpr int64_t kVectorBytes = 16;

}  // namespace

Layout lay_out(Random& random, Style style, const Shape& shape, Element element, int may_broadcast) {
  const auto is_odd = [&](int one_in) { return style == Style::kAny && random.one_in(one_in); };
  std::vector<int> order(shape.rank);  // the innermost first
  std::iota(order.rbegin(), order.rend(), 0);
  if (is_odd(3)) random.shuffle(order);
  if (style == Style::kAligned && shape.rank > 2 && random.one_in(2)) random.shuffle(std::span(order).subspan(1));

  Layout layout{.origin = kGuardBytes + (is_odd(2) ? element.alignment * random.between(1, 7) : 0)};
  int64_t stride = element.bytes * (is_odd(6) ? 2 : 1);
  int64_t reach = element.bytes;  // past the origin
  for (const int dimension : order) {
    if (dimension < may_broadcast && is_odd(10)) continue;
    const int64_t span = stride * std::max<int64_t>(shape[dimension] - 1, 0);
    const bool is_reversed = is_odd(6);
    layout.strides[dimension] = is_reversed ? -stride : stride;
    (is_reversed ? layout.origin : reach) += span;
    stride += span;
    if (style == Style::kAligned) stride = (stride + kVectorBytes - 1) / kVectorBytes * kVectorBytes;
    if (style == Style::kAligned && random.one_in(2)) stride += kVectorBytes;
    if (is_odd(3)) stride += element.alignment * random.between(1, 3);
  }
  layout.bytes = layout.origin + reach + kGuardBytes;
  return layout;
}

int64_t broadcast_source(const Shape& narrow, const Shape& shape, int64_t i) {
  int64_t source = 0, stride = 1;
  for (int back = 1; back <= narrow.rank; ++back) {
    const int64_t size = shape[shape.rank - back];
    if (narrow[narrow.rank - back] == size) source += i % size * stride, stride *= size;
    i /= size;
  }
  return source;
}

Shape with_columns(Shape shape, int64_t columns) {
  shape.sizes[shape.rank - 1] = columns;
  return shape;
}

Shape without_columns(const Shape& shape) { return Shape(std::span(shape.sizes).first(shape.rank - 1)); }

Tensor slice(Tensor tensor, int dimension, int64_t first, int64_t count) {
  tensor.data = static_cast<std::byte*>(tensor.data) + first * tensor.strides[dimension] * size_of(tensor.type);
  tensor.shape.sizes[dimension] = count;
  return tensor;
}

}  // namespace quern::test
