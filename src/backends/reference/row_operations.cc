#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>
#include <numeric>

#include "backends/operations.h"
#include "backends/reference/operations.h"

namespace quern::reference {
namespace {

double compute(Arithmetic arithmetic, double a, double b) {
  switch (arithmetic) {
    case Arithmetic::kAdd:
      return a + b;
    case Arithmetic::kDivide:
      return a / b;
    case Arithmetic::kSilu:
      return activate(Activation::kSilu, a);
    case Arithmetic::kGelu:
      return activate(Activation::kGelu, a);
    case Arithmetic::kGatedSilu:
      return activate(Activation::kSilu, a) * b;
    case Arithmetic::kGatedGelu:
      return activate(Activation::kGelu, a) * b;
    default:
      return a * b;
  }
}

// How much of the scaling a pair gets, from 0 to 1.
double scaled_share(const Yarn& yarn, double base, double pairs, double pair) {
  const auto pair_that_turns = [&](double times) {
    return pairs * std::log(static_cast<double>(yarn.original_context) / (2 * std::numbers::pi * times)) /
           std::log(base);
  };
  double first = pair_that_turns(yarn.beta_fast);
  double last = pair_that_turns(yarn.beta_slow);
  if (yarn.whole_pairs) first = std::floor(first), last = std::ceil(last);
  // These limits are those that models were trained with.
  first = std::max(first, 0.0);
  last = std::min(last, 2 * pairs - 1);
  return std::clamp((pair - first) / std::max(last - first, 0.001), 0.0, 1.0);
}

Rope rope_of(const RopeOptions& options) {
  Rope rope{options.layout, Vector(options.rotated.value_or(0) / 2)};
  const auto pairs = static_cast<double>(rope.frequencies.size());
  for (int64_t i = 0; i < std::ssize(rope.frequencies); ++i) {
    const auto pair = static_cast<double>(i);
    const double share = options.yarn ? scaled_share(*options.yarn, options.base, pairs, pair) : 1;
    const double factor = options.frequency_factors ? load(*options.frequency_factors, {0, 0, 0, i}) : 1;
    rope.frequencies[i] = std::pow(options.base, -pair / pairs) * (1 - share + share / options.scaling) / factor;
  }
  return rope;
}

class ReferenceRows final : public RowOperations {
 public:
  void dequantize(const Blocks& blocks, const Tensor& out, Stream /*stream*/) const override {
    for_each_row(out.shape, [&](const Extents& row) { store_row(out, row, load_row(blocks, row)); });
  }

  void get_rows(const Blocks& table, const ConstTensor& ids, const Tensor& out, Stream /*stream*/) const override {
    for_each_row(out.shape, [&](const Extents& row) {
      const auto id = static_cast<int64_t>(load(ids, {0, row[0], row[1], row[2]}));
      store_row(out, row, load_row(table, {0, 0, id, 0}));
    });
  }

  void elementwise(const ElementwiseCall& call, Stream /*stream*/) const override {
    for_each_row(call.out.shape, [&](const Extents& row) {
      Vector a = load_row(call.a, row);
      const Vector b = call.b.data != nullptr ? load_row(call.b, row) : Vector(a.size(), call.factor);
      for (size_t i = 0; i < a.size(); ++i) a[i] = compute(call.arithmetic, a[i], b[i]);
      store_row(call.out, row, a);
    });
  }

  void scores(const ScoresCall& call, Stream /*stream*/) const override {
    const SoftmaxOptions& options = call.options;
    for_each_row(call.out.shape, [&](const Extents& row) {
      Vector scores = load_row(call.scores, row);
      for (double& score : scores) score *= options.scale;
      if (options.mask) add(scores, load_row(*options.mask, row));
      const double slope =
          options.alibi_max_bias == 0 ? 0 : alibi_slope(options.alibi_max_bias, row[1], call.out.shape[1]);
      for (size_t key = 0; key < scores.size(); ++key) {
        const double distance = static_cast<double>(options.past) + static_cast<double>(row[2]) - key;
        scores[key] = call.is_causal && distance < 0 ? -INFINITY : scores[key] - slope * std::abs(distance);
      }
      if (call.takes_softmax) softmax(scores);
      store_row(call.out, row, scores);
    });
  }

  void norm(const NormCall& call, Stream /*stream*/) const override {
    const NormOptions& options = call.options;
    const Vector gain = options.gain ? load_row(*options.gain, {}) : Vector(call.out.shape[3], 1);
    const Vector bias = options.bias ? load_row(*options.bias, {}) : Vector(call.out.shape[3], 0);
    for_each_row(call.out.shape, [&](const Extents& row) {
      Vector x = load_row(call.x, row);
      standardize(call.kind, options.epsilon, x);
      for (size_t i = 0; i < x.size(); ++i) x[i] = x[i] * gain[i] + bias[i];
      store_row(call.out, row, x);
    });
  }

  void rope(const RopeCall& call, Stream /*stream*/) const override {
    const Rope rope = rope_of(call.options);
    const double magnitude = call.options.yarn ? call.options.yarn->magnitude.value_or(1) : 1;
    for_each_row(call.out.shape, [&](const Extents& row) {
      Vector head = load_row(call.x, row);
      rotate(rope, load(call.positions, {0, 0, row[0], row[1]}), head);
      for (double& element : std::span(head).first(2 * rope.frequencies.size())) element *= magnitude;
      store_row(call.out, row, head);
    });
  }

  void copy(const ConstTensor& x, const Tensor& out, Stream /*stream*/) const override {
    for_each_row(out.shape, [&](Extents to) {
      for (; to[3] < out.shape[3]; ++to[3]) {
        const Extents from = {to[0] % x.shape[0], to[1] % x.shape[1], to[2] % x.shape[2], to[3] % x.shape[3]};
        const auto* source = static_cast<const std::byte*>(x.data) + offset_of(from, x.strides) * size_of(x.type);
        auto* target = static_cast<std::byte*>(out.data) + offset_of(to, out.strides) * size_of(out.type);
        if (x.type == out.type) {
          std::memmove(target, source, size_of(x.type));  // a double can't hold every I64
        } else {
          store(out.type, target, load(x.type, source));
        }
      }
    });
  }

  void top_k(const TopKCall& call, Stream /*stream*/) const override {
    for_each_row(call.indexes.shape, [&](const Extents& row) {
      const Vector x = load_row(call.x, row);
      const std::vector<int64_t> order = highest_indexes(x, call.indexes.shape[3]);
      Vector results(order.begin(), order.end());
      store_row(call.indexes, row, results);
      std::transform(order.begin(), order.end(), results.begin(), [&](int64_t index) { return x[index]; });
      if (call.values.data != nullptr) store_row(call.values, row, results);
    });
  }
};

}  // namespace

const RowOperations& row_operations() {
  static const ReferenceRows operations;
  return operations;
}

}  // namespace quern::reference
