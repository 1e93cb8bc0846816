#pragma once

#include <cstdint>
#include <initializer_list>

#include "quern/tensor.h"

namespace quern::test {

// The same seed gives the same choices with any standard library.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t bits();
  // Both ends included.
  int64_t between(int64_t least, int64_t most) { return least + static_cast<int64_t>(bits() % (most - least + 1)); }
  bool one_in(int64_t count) { return between(1, count) == 1; }
  // Nearly normal, with a mean of 0 and a deviation of 1. It is never 0.
  float normal();

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[bits() % choices.size()];
  }

  template <class Range>
  void shuffle(Range&& range) {
    for (auto i = static_cast<int64_t>(range.size()) - 1; i > 0; --i) std::swap(range[i], range[between(0, i)]);
  }

  // From 1 to `most`, as often small as large, and mostly at or beside a size where kernels change their ways.
  int64_t size(int64_t most);
  // Rows of `columns` in `least_rank` or more dimensions, up to `elements` in all unless one row has more. Now and then
  // there are no rows.
  Shape shape(int64_t columns, int64_t elements, int least_rank = 1);
  // One that broadcasts to `shape`.
  Shape narrower(const Shape& shape);
  DataType float_type() { return pick({DataType::kF32, DataType::kF32, DataType::kF16, DataType::kBF16}); }
  DataType id_type() { return pick({DataType::kI32, DataType::kI64}); }

 private:
  uint64_t state_;
};

}  // namespace quern::test
