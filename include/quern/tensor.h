// Views of the caller's memory. Dimensions are in the order of NumPy and PyTorch: the last is a row.
#pragma once

#include <array>
#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <span>

#include "quern/data_type.h"
#include "quern/device.h"
#include "quern/format.h"

namespace quern {

constexpr int kMaxRank = 4;
using Extents = std::array<int64_t, kMaxRank>;

struct Shape {
  int rank = 0;
  Extents sizes{};  // the first `rank` count

  Shape() = default;
  // These throw on more than kMaxRank sizes, or on a negative one.
  Shape(std::initializer_list<int64_t> list) : Shape(std::span(list.begin(), list.size())) {}
  explicit Shape(std::span<const int64_t> list);

  constexpr int64_t operator[](int dimension) const { return sizes[dimension]; }
  [[nodiscard]] int64_t elements() const;
  // For elements that lie side by side, row after row.
  [[nodiscard]] Extents dense_strides() const;

  bool operator==(const Shape&) const = default;
};

template <class Void>
struct BasicTensor {
  Void* data = nullptr;  // the element whose indexes are all 0
  DataType type = DataType::kF32;
  Shape shape;
  Device device;
  Extents strides = shape.dense_strides();  // in elements; they may be negative, and for an input 0

  template <std::same_as<const void> ConstVoid>
  operator BasicTensor<ConstVoid>() const {  // NOLINT(google-explicit-constructor): as a pointer converts to const
    return {data, type, shape, device, strides};
  }
};
using Tensor = BasicTensor<void>;
using ConstTensor = BasicTensor<const void>;

// Weights as a GGUF file stores them. Each row is a run of whole blocks.
struct Blocks {
  const void* data = nullptr;
  Format format{};
  Shape shape;  // in weights
  Device device;
  Extents strides = dense_strides();  // in bytes; the last is from one block to the next

  [[nodiscard]] Extents dense_strides() const;
};

}  // namespace quern
