// The definition of each operation, in scalar double precision.
#pragma once

#include <span>
#include <vector>

#include "backends/plan.h"

namespace quern::reference {

using Vector = std::vector<double>;

// One position's key and value for one head.
struct KeyValue {
  std::span<const double> key, value;
};

void add(std::span<double> sum, std::span<const double> term);
Vector matrix_row(const Matrix& matrix, int64_t row);
// One result for each input.
std::vector<Vector> project(const Projection& projection, std::span<const Vector> inputs);
void normalize(const Norm& norm, std::span<double> x);
void rotate(const Rope& rope, int position, std::span<double> head);
double activate(Activation activation, double x);
// The mean of the values, weighted by softmax(scale * query . key).
Vector attend(std::span<const double> query, std::span<const KeyValue> visible, double scale);

}  // namespace quern::reference
