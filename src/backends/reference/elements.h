// Reading and writing the elements of tensors, as doubles.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "quern/tensor.h"

namespace quern::reference {

using Vector = std::vector<double>;

constexpr bool is_integer(DataType type) {
  return type == DataType::kI16 || type == DataType::kI32 || type == DataType::kI64;
}

// The nearest number of a float type, with ties to even. Integer types leave the value as it is.
double rounded(DataType type, double value);
double load(DataType type, const std::byte* element);
void store(DataType type, std::byte* element, double value);

// The rest is for four dimensions.

// Calls visit(index) with the index of each row's first element.
template <class Visit>
void for_each_row(const Shape& shape, Visit visit) {
  for (int64_t a = 0; a < shape[0]; ++a) {
    for (int64_t b = 0; b < shape[1]; ++b) {
      for (int64_t c = 0; c < shape[2]; ++c) visit(Extents{a, b, c, 0});
    }
  }
}

constexpr int64_t offset_of(const Extents& index, const Extents& strides) {
  return index[0] * strides[0] + index[1] * strides[1] + index[2] * strides[2] + index[3] * strides[3];
}

double load(const ConstTensor& tensor, const Extents& index);
Vector load_row(const ConstTensor& tensor, const Extents& row);
Vector load_row(const Blocks& blocks, const Extents& row);
void store_row(const Tensor& tensor, const Extents& row, std::span<const double> values);
// The bytes of a row's blocks, side by side.
void gather_row(const Blocks& blocks, const Extents& row, std::byte* out);

}  // namespace quern::reference
