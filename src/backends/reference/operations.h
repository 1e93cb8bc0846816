// The arithmetic that the reference's executor and its stand-alone operations share, in scalar double precision.
#pragma once

#include <span>
#include <vector>

#include "backends/plan.h"
#include "backends/reference/elements.h"

namespace quern::reference {

// One position's key and value for one head.
struct KeyValue {
  std::span<const double> key, value;
};

double dot(std::span<const double> a, std::span<const double> b);
void add(std::span<double> sum, std::span<const double> term);
Vector matrix_row(const Matrix& matrix, int64_t row);
// One result for each input.
std::vector<Vector> project(const Projection& projection, std::span<const Vector> inputs);
// A norm without its gain and bias.
void standardize(NormKind kind, double epsilon, std::span<double> x);
void normalize(const Norm& norm, std::span<double> x);
void rotate(const Rope& rope, double position, std::span<double> head);
double activate(Activation activation, double x);
double alibi_slope(double max_bias, int64_t head, int64_t heads);
// Where the `count` highest are, in falling order. Ties go to the lowest index, and NaN is highest.
std::vector<int64_t> highest_indexes(std::span<const double> x, int64_t count);
// Scores that are all -infinity give zeros.
void softmax(std::span<double> scores);
// The sum of the values, each times its weight.
Vector mix_values(std::span<const KeyValue> visible, std::span<const double> weights, size_t head_size);
// The mean of the values, weighted by softmax(scale * query . key).
Vector attend(std::span<const double> query, std::span<const KeyValue> visible, double scale);

}  // namespace quern::reference
