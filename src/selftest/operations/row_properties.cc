// The operations that work on each row alone.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/reference/operations.h"
#include "quern/operations.h"
#include "selftest/operations/properties.h"

namespace quern::test {
namespace {

// In units of kUnitError: what a sum over a row of x loses, and a few operations after it. Roundings mostly cancel, but
// those of equal terms add up in each of the 16 or more partial sums.
double sum_error(const Array& x) {
  const auto terms = static_cast<double>(columns_of(x.shape));
  return 8 + std::sqrt(terms) + (x.on_device.strides[x.shape.rank - 1] == 0 ? terms / 16 : 0);
}

// The mean of term(i) over each row.
Vector row_means(const Shape& shape, const PerElement& term) {
  const int64_t columns = columns_of(shape);
  Vector means(without_columns(shape).elements());
  for (int64_t i = 0; i < shape.elements(); ++i) means[i / columns] += term(i) / static_cast<double>(columns);
  return means;
}

// Rows of their own size and mean.
PerElement varied_rows(Case& test, const Shape& shape) {
  return [&test, columns = columns_of(shape), size = 0.0, mean = 0.0](int64_t i) mutable {
    if (i % columns == 0) {
      size = test.random.pick({1.0, 1.0, 1.0, 0.003, 300.0, 0.0});  // near epsilon, and with squares past F16
      mean = test.random.pick({0.0, 0.0, 1.0, 50.0});
    }
    return size * (mean + test.random.normal());
  };
}

void check_norm(Case& test, const Shape& shape, NormKind kind) {
  const int64_t columns = columns_of(shape);
  const auto arrays = test.input_and_output(shape, varied_rows(test, shape));
  const Array &x = arrays.first, &out = arrays.second;
  const Array* gain = test.random.one_in(4) ? nullptr : &test.input("gain", {columns}, test.normal(1, 0.5));
  const Array* bias = test.random.one_in(2) ? nullptr : &test.input("bias", {columns}, test.normal());
  const float epsilon = test.random.pick({1e-5F, 1e-6F, 0.1F});
  test.note(fmt::format("epsilon {}", epsilon));
  const auto operation = kind == NormKind::kRms ? rms_norm : layer_norm;
  test.run([&](const Side& on) { operation(on(x), on(out), {epsilon, on(gain), on(bias)}, on.stream); });

  // The mean is good to a sum's error of the elements' size, and the spread to the same of its own.
  const Vector means = row_means(shape, [&](int64_t i) { return kind == NormKind::kLayer ? x.given[i] : 0; });
  const Vector variances = row_means(shape, [&](int64_t i) { return std::pow(x.given[i] - means[i / columns], 2); });
  const double error = sum_error(x) * kUnitError;
  test.expect_near(out, [&](int64_t i) {
    const double spread = std::sqrt(variances[i / columns] + epsilon);
    const double size =
        std::abs(x.given[i]) / spread + (kind == NormKind::kLayer ? 1 : 0) + std::abs(means[i / columns]) / spread;
    return error * size * (gain != nullptr ? std::abs(gain->given[i % columns]) : 1) +
           kUnitError * std::abs(out.expected[i]) + kLeastFloat;
  });
}

int64_t random_past(Case& test, const Shape& shape) {
  const int64_t usual = std::max<int64_t>(columns_of(shape) - shape[shape.rank - 2], 0);
  return test.random.pick<int64_t>({0, usual, usual, test.random.between(0, columns_of(shape) + 2)});
}

// The size of what ALiBi adds to each score.
PerElement alibi_size(const Shape& shape, float max_bias, int64_t past) {
  if (max_bias == 0) return [](int64_t) { return 0.0; };
  const int64_t heads = shape[shape.rank - 3], queries = shape[shape.rank - 2], keys = columns_of(shape);
  Vector slopes(heads);
  for (int64_t head = 0; head < heads; ++head) slopes[head] = reference::alibi_slope(max_bias, head, heads);
  return [=](int64_t i) {
    return slopes[i / keys / queries % heads] * static_cast<double>(std::abs(past + i / keys % queries - i % keys));
  };
}

// A slope is a power of two whose exponent, up to 8, is rounded.
constexpr double kSlopeError = 12;

void check_causal_mask(Case& test, const Shape& shape) {
  const auto arrays = test.input_and_output(shape, test.normal());
  const int64_t past = random_past(test, shape);
  test.note(fmt::format("past {}", past));
  test.run([&](const Side& on) { causal_mask(on(arrays.first), past, on(arrays.second), on.stream); });
  test.expect_exact(arrays.second);
}

void check_alibi(Case& test, const Shape& shape) {
  const auto arrays = test.input_and_output(shape, test.normal());
  const Array& out = arrays.second;
  const int64_t past = random_past(test, shape);
  const float max_bias = test.random.pick({8.F, 8.F, 2.5F});
  test.note(fmt::format("max_bias {}, past {}", max_bias, past));
  test.run([&](const Side& on) { alibi(on(arrays.first), max_bias, past, on(out), on.stream); });
  const PerElement term = alibi_size(shape, max_bias, past);
  test.expect_near(out, [&](int64_t i) { return kUnitError * (kSlopeError * term(i) + std::abs(out.expected[i])); });
}

// Some rows are hidden whole, and some up to a point.
PerElement hiding(Case& test, const Shape& shape, double deviation) {
  const int64_t columns = shape.rank == 0 ? 1 : columns_of(shape);
  return [&test, deviation, columns, hidden = int64_t{0}](int64_t i) mutable -> double {
    if (i % columns == 0) hidden = test.random.pick<int64_t>({0, 0, 0, columns, test.random.between(0, columns)});
    return i % columns < hidden || test.random.one_in(16) ? -INFINITY : deviation * test.random.normal();
  };
}

void check_softmax(Case& test, const Shape& shape) {
  Random& random = test.random;
  const int64_t columns = columns_of(shape);
  const double mean = random.pick({0, 0, 0, 1000, -1000});  // past the range of exp
  const double deviation = random.pick({0.1, 3.0, 3.0, 40.0});
  const auto arrays =
      test.input_and_output(shape, random.one_in(5) ? hiding(test, shape, deviation) : test.normal(mean, deviation));
  const Array &x = arrays.first, &out = arrays.second;
  const Shape mask_shape = random.narrower(shape);
  const Array* mask = random.one_in(2) ? nullptr : &test.input("mask", mask_shape, hiding(test, mask_shape, 1));
  const float scale = random.pick({1.F, 0.125F, 1.7F});
  const float max_bias = shape.rank >= 3 && random.one_in(2) ? 8 : 0;
  const int64_t past = max_bias != 0 ? random_past(test, shape) : 0;
  test.note(fmt::format("scale {}, alibi_max_bias {}, past {}", scale, max_bias, past));
  test.run([&](const Side& on) { softmax(on(x), on(out), {scale, on(mask), max_bias, past}, on.stream); });

  // An exponent is off by a few roundings of its terms. That is a relative error in its own result, and in the total.
  const PerElement alibi_term = alibi_size(shape, max_bias, past);
  const auto exponent_error = [&](int64_t i) -> double {
    if (out.expected[i] == 0) return 0;
    const double mask_term = mask != nullptr ? mask->given[broadcast_source(mask_shape, shape, i)] : 0;
    return 4 * (std::abs(scale * x.given[i]) + std::abs(mask_term)) + (4 + kSlopeError) * alibi_term(i);
  };
  const Vector total_errors =
      row_means(shape, [&](int64_t i) { return static_cast<double>(columns) * out.expected[i] * exponent_error(i); });
  const double error = sum_error(x);
  test.expect_near(out, [&](int64_t i) {
    return kUnitError * out.expected[i] * (error + exponent_error(i) + total_errors[i / columns]) + 4 * kLeastFloat;
  });
}

RopeOptions random_rope(Case& test, int64_t head_size) {
  Random& random = test.random;
  RopeOptions options{.layout = random.pick({RopeLayout::kAdjacent, RopeLayout::kHalfSplit}),
                      .base = random.pick({1e4F, 5e5F, 1e6F}),
                      .scaling = random.pick({1.F, 1.F, 4.F, 2.5F})};
  if (head_size % 2 == 1 || random.one_in(3)) options.rotated = head_size / random.pick({2, 4, 8}) * 2;
  test.note(fmt::format("{}, {} rotated, base {}, scaling {}",
                        options.layout == RopeLayout::kAdjacent ? "adjacent" : "half-split",
                        options.rotated.value_or(head_size), options.base, options.scaling));
  if (!random.one_in(3)) return options;
  Yarn yarn{.original_context = random.pick({64, 4096, 32768}),
            .beta_fast = random.pick({32.F, 8.F}),
            .beta_slow = random.pick({1.F, 2.F}),
            .whole_pairs = random.one_in(2)};
  if (random.one_in(2)) yarn.magnitude = 1.25F;
  test.note(fmt::format("YaRN from {}, betas {} and {}, whole pairs {}, magnitude {}", yarn.original_context,
                        yarn.beta_fast, yarn.beta_slow, yarn.whole_pairs, yarn.magnitude ? "1.25" : "absent"));
  options.yarn = yarn;
  return options;
}

void check_rope(Case& test, const Shape& shape) {
  const int64_t head_size = columns_of(shape), heads = shape[shape.rank - 2];
  const auto arrays = test.input_and_output(shape, test.normal());
  const Array &x = arrays.first, &out = arrays.second;
  const Shape tokens = without_columns(without_columns(shape));
  const int64_t context = test.random.pick({4, 300, 300, 131'072});
  const Array& positions =
      test.ids("positions", test.random.narrower(tokens), [&](int64_t) { return test.random.between(0, context); });
  const RopeOptions options = random_rope(test, head_size);
  const int64_t pairs = options.rotated.value_or(head_size) / 2;
  const Array* factors =
      test.random.one_in(3)
          ? &test.input("frequency_factors", {pairs}, [&](int64_t) { return 1 + 2 * std::abs(test.random.normal()); })
          : nullptr;
  test.run([&](const Side& on) {
    RopeOptions own = options;
    own.frequency_factors = on(factors);
    rope(on(x), on(positions), on(out), own, on.stream);
  });

  // A sine is good to 16 roundings of 1. An angle is good to 4 of itself, and to those of its frequency's logarithm.
  Vector angle_errors(pairs);
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const double logarithm = std::log(options.base) * static_cast<double>(pair) / static_cast<double>(pairs);
    angle_errors[pair] = (4 + 2 * logarithm) * std::exp(-logarithm);
  }
  const bool is_adjacent = options.layout == RopeLayout::kAdjacent;
  test.expect_near(out, [&](int64_t i) -> double {
    const int64_t element = i % head_size;
    if (element >= 2 * pairs) return 0;
    const int64_t partner = i - element + (is_adjacent ? element ^ 1 : (element + pairs) % (2 * pairs));
    const double position = positions.given[broadcast_source(positions.shape, tokens, i / head_size / heads)];
    return kUnitError * (std::abs(out.expected[i]) + std::abs(out.expected[partner])) *
           (16 + position * angle_errors[is_adjacent ? element / 2 : element % pairs]);
  });
}

// Rows of distinct numbers, of ties, of numbers in order, and with NaN, infinities and both zeros.
PerElement ranked_rows(Case& test, const Shape& shape) {
  return [&test, columns = columns_of(shape), kind = int64_t{0}](int64_t i) mutable -> double {
    Random& random = test.random;
    const int64_t column = i % columns;
    if (column == 0) kind = random.between(0, 9);
    const auto place = static_cast<double>(column) / 8;
    if (kind == 0) return std::round(random.normal());
    if (kind == 1) return place;
    if (kind == 2) return -place;
    if (kind == 3) return -INFINITY;
    if (kind == 4) return random.pick({0.0, -0.0, -1.0});
    if (kind == 5 && random.one_in(1 + columns / 6)) return random.pick<double>({NAN, -NAN, INFINITY, -INFINITY});
    return random.normal() - (kind == 6 ? 10 : 0);
  };
}

void check_top_k(Case& test, const Shape& shape) {
  const int64_t columns = columns_of(shape);
  const Array& x = test.input("x", shape, ranked_rows(test, shape));
  const int64_t k = test.random.size(test.random.one_in(3) ? columns : 64);
  const Shape kept = with_columns(shape, std::min(k, columns));
  const Array& values = test.output("values", test.float_type(), kept);
  const Array& indexes = test.output("indexes", test.random.id_type(), kept);
  test.run([&](const Side& on) { top_k(on(x), on(values), on(indexes), on.stream); });
  test.expect_exact(indexes);
  test.expect_exact(values);
}

void check_argmax(Case& test, const Shape& any) {
  const Shape shape = with_columns(any, std::max<int64_t>(columns_of(any), 1));
  const Array& x = test.input("x", shape, ranked_rows(test, shape));
  const Array& indexes = test.output("indexes", test.random.id_type(), without_columns(shape));
  test.run([&](const Side& on) { argmax(on(x), on(indexes), on.stream); });
  test.expect_exact(indexes);
}

}  // namespace

void add_row_properties(Properties& properties) {
  add_on_shapes(properties, "rope", 3, check_rope);
  properties.push_back({"rope", "usual_heads", 100, [](Case& test) {
                          const auto head_size = test.in_turn<int64_t>({64, 80, 96, 112, 128, 256});
                          check_rope(test, test.random.shape(head_size, 60'000, 3));
                        }});
  add_on_shapes(properties, "softmax", 1, check_softmax);
  add_on_shapes(properties, "causal_mask", 3, check_causal_mask);
  add_on_shapes(properties, "alibi", 3, check_alibi);
  add_on_shapes(properties, "rms_norm", 1,
                [](Case& test, const Shape& shape) { check_norm(test, shape, NormKind::kRms); });
  add_on_shapes(properties, "layer_norm", 1,
                [](Case& test, const Shape& shape) { check_norm(test, shape, NormKind::kLayer); });
  add_on_shapes(properties, "top_k", 1, check_top_k);
  add_on_shapes(properties, "argmax", 1, check_argmax);
}

}  // namespace quern::test
