// Sizes and views that all vector kernels use.
#pragma once

#include <cstddef>
#include <type_traits>

namespace quern::cpu {

// The floats in the widest vector of any instruction set.
constexpr int kMaxLanes = 16;
// A tile has a row of a matrix in each lane of a vector, and a panel has this many tiles.
constexpr ptrdiff_t kPanelTiles = 4;

template <class Integer>
constexpr Integer divide_up(Integer value, std::type_identity_t<Integer> divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Integer>
constexpr Integer round_up(Integer value, std::type_identity_t<Integer> multiple) {
  return divide_up(value, multiple) * multiple;
}

// Rows that lie `stride` elements apart.
template <class Element>
struct Strided {
  Element* data;
  ptrdiff_t stride;

  [[nodiscard]] Element* row(ptrdiff_t index) const { return data + index * stride; }
  [[nodiscard]] Strided from(ptrdiff_t index, ptrdiff_t column) const { return {row(index) + column, stride}; }
};

}  // namespace quern::cpu
