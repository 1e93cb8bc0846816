// How several tensors of one shape are gone through together, whatever their strides. Operand 0 is the output.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>

#include "formats/scales.h"
#include "quern/tensor.h"

namespace quern {

// A divisor that a multiplication stands in for. Dividends are below 2^63.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int64_t value)
      : value_(value),
        shift_(static_cast<int>(std::bit_width(static_cast<uint64_t>(value - 1)))),
        multiplier_(static_cast<uint64_t>((__uint128_t{1} << (63 + shift_)) / value) + 1) {}

  // Leaves the quotient in `dividend`.
  QUERN_PORTABLE int64_t take_remainder(int64_t& dividend) const {
    const int64_t whole = dividend;
    dividend = static_cast<int64_t>(
        static_cast<uint64_t>(__uint128_t{multiplier_} * (static_cast<uint64_t>(whole) << 1) >> 64) >> shift_);
    return whole - dividend * value_;
  }

 private:
  int64_t value_ = 1;
  int shift_ = 0;
  uint64_t multiplier_ = (uint64_t{1} << 63) + 1;
};

// One for each operand.
template <int kOperands>
using Offsets = std::array<int64_t, kOperands>;

// Dimensions, from the one along which the output lies closest to the one along which it lies farthest.
template <int kOperands, int kMaxAxes = kMaxRank>
class Axes {
 public:
  struct Axis {
    int64_t size = 1;
    Offsets<kOperands> strides{};

    void take_steps_of(int64_t length) {
      size = (size + length - 1) / length;
      for (int64_t& stride : strides) stride *= length;
    }
  };

  // Those of the first `dimensions` of a shape.
  static Axes of(const Shape& shape, int dimensions, const std::array<Extents, kOperands>& strides) {
    Axes axes;
    for (int dimension = 0; dimension < dimensions; ++dimension) {
      Axis axis{shape[dimension]};
      for (int i = 0; i < kOperands; ++i) axis.strides[i] = strides[i][dimension];
      axes.add(axis);
    }
    return axes;
  }

  // Joins the axis to its neighbours if it carries on from them in all operands.
  void add(const Axis& axis) {
    if (axis.size == 1) return;
    int place = count_++;
    for (; place > 0 && std::abs(axes_[place - 1].strides[0]) > std::abs(axis.strides[0]); --place) {
      axes_[place] = axes_[place - 1];
    }
    axes_[place] = axis;
    join_if_possible(place);
    join_if_possible(place - 1);
  }

  // A single element has one axis. Those past the last have the size 1.
  [[nodiscard]] int count() const { return std::max(count_, 1); }
  Axis& operator[](int index) { return axes_[index]; }
  const Axis& operator[](int index) const { return axes_[index]; }

  [[nodiscard]] int64_t elements() const {
    int64_t product = 1;
    for (int i = 0; i < count_; ++i) product *= axes_[i].size;
    return product;
  }

  [[nodiscard]] bool lies_closer(int operand, int axis, int other) const {
    const int64_t stride = std::abs(axes_[axis].strides[operand]);
    return stride != 0 && stride < std::abs(axes_[other].strides[operand]);
  }

  // An axis along which an input lies closer than along the output's first, and that makes tiles worth turning. Or 0.
  [[nodiscard]] int cross_axis() const {
    constexpr int kLeastSide = 8;
    int cross = 0;
    for (int operand = 1; operand < kOperands && cross == 0 && axes_[0].size >= kLeastSide; ++operand) {
      for (int i = 1; i < count_; ++i) {
        if (axes_[i].size >= kLeastSide && lies_closer(operand, i, cross)) cross = i;
      }
    }
    return cross;
  }

 private:
  void join_if_possible(int inner) {
    if (inner < 0 || inner + 1 >= count_) return;
    for (int i = 0; i < kOperands; ++i) {
      if (axes_[inner + 1].strides[i] != axes_[inner].strides[i] * axes_[inner].size) return;
    }
    axes_[inner].size *= axes_[inner + 1].size;
    for (int i = inner + 1; i + 1 < count_; ++i) axes_[i] = axes_[i + 1];
    axes_[--count_] = {};
  }

  int count_ = 0;
  std::array<Axis, kMaxAxes> axes_{};
};

// Numbers the elements of some axes, the first of which runs fastest.
template <int kOperands, int kMaxAxes = kMaxRank>
class Walk {
 public:
  explicit Walk(const Axes<kOperands, kMaxAxes>& axes) : count_(axes.elements()) {
    int used = 0;
    for (int i = 0; i < axes.count(); ++i) {
      if (axes[i].size > 1) steps_[used++] = {Divisor(axes[i].size), axes[i].strides};
    }
    last_ = std::max(used - 1, 0);
  }

  [[nodiscard]] QUERN_PORTABLE int64_t count() const { return count_; }

  QUERN_PORTABLE Offsets<kOperands> operator[](int64_t index) const {
    Offsets<kOperands> offsets{};
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int axis = 0;; ++axis) {
      const int64_t place = axis == last_ ? index : steps_[axis].size.take_remainder(index);
      for (int i = 0; i < kOperands; ++i) offsets[i] += place * steps_[axis].strides[i];
      if (axis == last_) return offsets;
    }
  }

 private:
  struct Step {
    Divisor size;
    Offsets<kOperands> strides{};
  };

  int64_t count_;
  int last_ = 0;
  std::array<Step, kMaxAxes> steps_{};
};

}  // namespace quern
