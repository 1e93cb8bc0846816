#include "backends/reference/operations.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

namespace quern::reference {
namespace {

// Unlike inner_product, transform_reduce may overlap its additions.
double dot(std::span<const double> a, std::span<const double> b) {
  return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0);
}

double bias_at(const std::vector<float>& bias, size_t i) { return bias.empty() ? 0 : bias[i]; }

}  // namespace

void add(std::span<double> sum, std::span<const double> term) {
  for (size_t i = 0; i < sum.size(); ++i) sum[i] += term[i];
}

Vector matrix_row(const Matrix& matrix, int64_t row) {
  std::vector<float> weights(matrix.columns);
  dequantize(matrix.format, matrix.row(row), weights);
  return {weights.begin(), weights.end()};
}

std::vector<Vector> project(const Projection& projection, std::span<const Vector> inputs) {
  std::vector<Vector> results(inputs.size(), Vector(projection.weights.rows));
  if (inputs.empty()) return results;
  for (int64_t row = 0; row < projection.weights.rows; ++row) {
    const Vector weights = matrix_row(projection.weights, row);
    for (size_t i = 0; i < inputs.size(); ++i)
      results[i][row] = dot(weights, inputs[i]) + bias_at(projection.bias, row);
  }
  return results;
}

void normalize(const Norm& norm, std::span<double> x) {
  const auto size = static_cast<double>(x.size());
  if (norm.kind == NormKind::kLayer) {
    const double mean = std::reduce(x.begin(), x.end()) / size;
    for (double& element : x) element -= mean;
  }
  const double spread = std::sqrt(dot(x, x) / size + norm.epsilon);
  for (size_t i = 0; i < x.size(); ++i) x[i] = x[i] / spread * norm.gain[i] + bias_at(norm.bias, i);
}

void rotate(const Rope& rope, int position, std::span<double> head) {
  const size_t pairs = rope.frequencies.size();
  const bool adjacent = rope.layout == RopeLayout::kAdjacent;
  for (size_t i = 0; i < pairs; ++i) {
    double& x = head[adjacent ? 2 * i : i];
    double& y = head[adjacent ? 2 * i + 1 : i + pairs];
    const double angle = position * rope.frequencies[i];
    const double turned_x = x * std::cos(angle) - y * std::sin(angle);
    y = x * std::sin(angle) + y * std::cos(angle);
    x = turned_x;
  }
}

double activate(Activation activation, double x) {
  if (activation == Activation::kSilu) return x / (1 + std::exp(-x));
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

Vector attend(std::span<const double> query, std::span<const KeyValue> visible, double scale) {
  Vector scores(visible.size());
  for (size_t i = 0; i < visible.size(); ++i) scores[i] = scale * dot(query, visible[i].key);
  const double highest = *std::max_element(scores.begin(), scores.end());
  double total = 0;
  Vector mean(query.size());
  for (size_t i = 0; i < visible.size(); ++i) {
    const double weight = std::exp(scores[i] - highest);
    total += weight;
    for (size_t j = 0; j < mean.size(); ++j) mean[j] += weight * visible[i].value[j];
  }
  for (double& element : mean) element /= total;
  return mean;
}

}  // namespace quern::reference
