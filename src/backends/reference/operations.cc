#include "backends/reference/operations.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <numeric>

namespace quern::reference {
namespace {

double bias_at(const std::vector<float>& bias, size_t i) { return bias.empty() ? 0 : bias[i]; }

bool ranks_higher(double a, double b) { return std::isnan(a) ? !std::isnan(b) : a > b; }

}  // namespace

// Unlike inner_product, transform_reduce may overlap its additions.
double dot(std::span<const double> a, std::span<const double> b) {
  return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0);
}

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

void standardize(NormKind kind, double epsilon, std::span<double> x) {
  const auto size = static_cast<double>(x.size());
  if (kind == NormKind::kLayer) {
    const double mean = std::reduce(x.begin(), x.end()) / size;
    for (double& element : x) element -= mean;
  }
  const double spread = std::sqrt(dot(x, x) / size + epsilon);
  for (double& element : x) element /= spread;
}

void normalize(const Norm& norm, std::span<double> x) {
  standardize(norm.kind, norm.epsilon, x);
  for (size_t i = 0; i < x.size(); ++i) x[i] = x[i] * norm.gain[i] + bias_at(norm.bias, i);
}

void rotate(const Rope& rope, double position, std::span<double> head) {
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

double alibi_slope(double max_bias, int64_t head, int64_t heads) {
  const auto whole = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(heads)));
  const int64_t half_steps = head < whole ? 2 * (head + 1) : 2 * (head - whole) + 1;
  return std::exp2(-max_bias * static_cast<double>(half_steps) / static_cast<double>(2 * whole));
}

std::vector<int64_t> highest_indexes(std::span<const double> x, int64_t count) {
  std::vector<int64_t> order(x.size());
  std::iota(order.begin(), order.end(), 0);
  std::partial_sort(order.begin(), order.begin() + count, order.end(), [&](int64_t a, int64_t b) {
    return ranks_higher(x[a], x[b]) || (!ranks_higher(x[b], x[a]) && a < b);
  });
  order.resize(count);
  return order;
}

void softmax(std::span<double> scores) {
  if (std::ranges::all_of(scores, [](double score) { return score == -INFINITY; })) {
    std::ranges::fill(scores, 0);
    return;
  }
  const double highest = std::ranges::max(scores);
  for (double& score : scores) score = std::exp(score - highest);
  const double total = std::reduce(scores.begin(), scores.end());
  for (double& score : scores) score /= total;
}

Vector mix_values(std::span<const KeyValue> visible, std::span<const double> weights, size_t head_size) {
  Vector sum(head_size);
  for (size_t i = 0; i < visible.size(); ++i) {
    for (size_t j = 0; j < head_size; ++j) sum[j] += weights[i] * visible[i].value[j];
  }
  return sum;
}

Vector attend(std::span<const double> query, std::span<const KeyValue> visible, double scale) {
  Vector scores(visible.size());
  for (size_t i = 0; i < visible.size(); ++i) scores[i] = scale * dot(query, visible[i].key);
  softmax(scores);
  return mix_values(visible, scores, query.size());
}

}  // namespace quern::reference
