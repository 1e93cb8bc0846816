#pragma once

#include "selftest/operations/case.h"

namespace quern::test {

// The deviation that a device's roundings give the product of a row of weights and a row of inputs.
class ProductNoise {
 public:
  // Both are dense, and their rows are numbered through all dimensions.
  ProductNoise(Device device, const Blocks& weights, std::span<const double> inputs);

  [[nodiscard]] double deviation(int64_t weight_row, int64_t input_row) const;

 private:
  // For each group of columns, two factors of its variance from each side.
  Vector weight_factors_, input_factors_;
  int64_t row_factors_;
};

}  // namespace quern::test
