// The operations that work on each element alone.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "formats/scales.h"
#include "quern/operations.h"
#include "selftest/operations/properties.h"

namespace quern::test {
namespace {

using Unary = void (*)(const ConstTensor&, const Tensor&, Stream);
using Binary = void (*)(const ConstTensor&, const ConstTensor&, const Tensor&, Stream);

// Mostly normal numbers. Now and then, some are ones that a careless conversion loses.
PerElement with_specials(Case& test) {
  if (test.random.one_in(2)) return test.normal();
  return [&test](int64_t) -> double {
    if (!test.random.one_in(4)) return test.random.normal();
    const double special = test.random.pick<double>(
        {INFINITY, NAN, 0, 65504, 65519, 65520, 1e5, 0x1p-24, 0x1p-25, 3e-6, 1 + 0x1p-11, 1 + 0x3p-11, 1 + 0x1p-8});
    return test.random.one_in(2) ? special : -special;
  };
}

// One rounding in F32, or two units in the last place for a quotient.
void expect_roundings(Case& test, const Array& out, int count) {
  test.expect_near(out, [&](int64_t i) { return count * kUnitError * std::abs(out.expected[i]) + kLeastFloat; });
}

// A sigmoid is good to a few roundings of 1, or of itself where it is tiny.
void expect_activation(Case& test, const Array& out, const PerElement& gate, const PerElement& up) {
  test.expect_near(out, [&](int64_t i) {
    const double size = std::abs(gate(i));
    return 8 * kUnitError * (std::abs(out.expected[i]) + (size < 32 ? size : 1e-9) * std::abs(up(i))) + kLeastFloat;
  });
}

struct Operands {
  Array *a, *b, *out;
};

Operands run_binary(Case& test, Binary operation, const Shape& shape, const PerElement& value) {
  auto [x, out] = test.input_and_output(shape, value);
  Operands operands{&x, &test.input("other", test.random.narrower(shape), value), &out};
  if (&x != &out && test.random.one_in(6)) {
    operands.a = &test.input("in place of x", test.random.narrower(shape), value);
  }
  if (test.random.one_in(3)) {
    test.note("the other input comes first");
    std::swap(operands.a, operands.b);
  }
  test.run([&](const Side& on) { operation(on(*operands.a), on(*operands.b), on(*operands.out), on.stream); });
  return operands;
}

PerElement broadcast(const Array& array, const Shape& shape) {
  return [&array, shape](int64_t i) { return array.given[broadcast_source(array.shape, shape, i)]; };
}

void check_scale(Case& test, const Shape& shape) {
  const auto arrays = test.input_and_output(shape, with_specials(test));
  const float factor = test.random.pick({0.F, -1.F, 0.3F, 1000.1F});
  test.note(fmt::format("factor {}", factor));
  test.run([&](const Side& on) { scale(on(arrays.first), factor, on(arrays.second), on.stream); });
  expect_roundings(test, arrays.second, 1);
}

void check_activation(Case& test, Unary operation, const Array& x, const Array& out) {
  test.run([&](const Side& on) { operation(on(x), on(out), on.stream); });
  expect_activation(test, out, broadcast(x, x.shape), [](int64_t) { return 1.0; });
}

// Every finite F16, 100 and -100 among them, and then every finite BF16.
Array& every_finite_number(Case& test) {
  return test.array("x", Role::kOrderedInput, DataType::kF32, {2, 1 << 16}, [](int64_t i) {
    const auto bits = static_cast<uint16_t>(i);
    const float value = i >> 16 == 0 ? Half{bits}.value() : float_from_bits(uint32_t{bits} << 16);
    return std::isfinite(value) ? value : 0;
  });
}

void add_activation(Properties& properties, const std::string& name, Unary plain, Binary gated) {
  add_on_shapes(properties, name, 1, [=](Case& test, const Shape& shape) {
    const auto [x, out] = test.input_and_output(shape, test.normal(0, 3));
    check_activation(test, plain, x, out);
  });
  properties.push_back({name, "every_finite_input", 1, [=](Case& test) {
                          const Array& x = every_finite_number(test);
                          check_activation(test, plain, x, test.output("out", DataType::kF32, x.shape));
                        }});
  add_on_shapes(properties, "gated_" + name, 1, [=](Case& test, const Shape& shape) {
    // At 316, a product is past the range of F16.
    const auto [gate, up, out] = run_binary(test, gated, shape, test.normal(0, test.random.pick({3, 3, 3, 316})));
    expect_activation(test, *out, broadcast(*gate, shape), broadcast(*up, shape));
  });
  properties.push_back({"gated_" + name, "every_finite_input", 1, [=](Case& test) {
                          const Array& x = every_finite_number(test);
                          const Array& up = test.input("up", {}, [](int64_t) { return -0.75; });
                          const Array& out = test.output("out", DataType::kF32, x.shape);
                          test.run([&](const Side& on) { gated(on(x), on(up), on(out), on.stream); });
                          expect_activation(test, out, broadcast(x, x.shape), broadcast(up, x.shape));
                        }});
}

// The types and values of a copy, which has floats in any mix or integers of one type.
class Copied {
 public:
  explicit Copied(Case& test) : test_(test) {
    if (test.random.one_in(3)) integers_ = test.random.pick({DataType::kI16, DataType::kI32, DataType::kI64});
  }

  Array& input(const Shape& shape) {
    if (!integers_) return test_.input("x", shape, with_specials(test_));
    // Any bits that a double can hold.
    return test_.array("x", Role::kInput, *integers_, shape, [&](int64_t) {
      const auto bits = static_cast<int64_t>(test_.random.bits());
      return static_cast<double>(bits >> (*integers_ == DataType::kI64 ? 11 : 64 - 8 * size_of(*integers_)));
    });
  }

  Array& output(const Shape& shape) { return test_.output("out", integers_ ? *integers_ : test_.float_type(), shape); }

 private:
  Case& test_;
  std::optional<DataType> integers_;
};

void check_copy(Case& test, Unary operation, const Shape& from, const Shape& to) {
  Copied copied(test);
  const Array& x = copied.input(from);
  const Array& out = copied.output(to);
  test.run([&](const Side& on) { operation(on(x), on(out), on.stream); });
  test.expect_exact(out);
}

void check_repeat(Case& test, Shape shape) {
  Shape tile = shape;
  for (int i = 0; i < shape.rank; ++i) {
    if (shape[i] == 0 || test.random.one_in(3)) continue;
    tile.sizes[i] = test.random.size(shape[i]);
    shape.sizes[i] -= shape[i] % tile[i];
  }
  check_copy(test, repeat, tile, shape);
}

void check_concat(Case& test, const Shape& shape) {
  Copied copied(test);
  const auto along = static_cast<int>(test.random.between(0, shape.rank - 1));
  std::vector<const Array*> parts;
  int64_t left = shape[along];
  for (int64_t count = test.random.pick({1, 2, 2, 3, 5, 20}); count > 0; --count) {
    Shape part = shape;
    left -= part.sizes[along] = count == 1 ? left : std::min(left, test.random.between(0, 2 * left / count + 1));
    parts.push_back(&copied.input(part));
  }
  const Array& out = copied.output(shape);
  const int dimension = test.random.one_in(2) ? along : along - shape.rank;
  test.note(fmt::format("dimension {}", dimension));
  test.run([&](const Side& on) {
    std::vector<ConstTensor> views(parts.size());
    std::ranges::transform(parts, views.begin(), [&](const Array* part) { return on(*part); });
    concat(views, dimension, on(out), on.stream);
  });
  test.expect_exact(out);
}

}  // namespace

void add_element_properties(Properties& properties) {
  const auto add_arithmetic = [&](const std::string& name, Binary operation, int roundings) {
    add_on_shapes(properties, name, 1, [=](Case& test, const Shape& shape) {
      expect_roundings(test, *run_binary(test, operation, shape, with_specials(test)).out, roundings);
    });
  };
  add_arithmetic("add", add, 1);
  add_arithmetic("mul", mul, 1);
  add_arithmetic("div", div, 4);
  add_on_shapes(properties, "scale", 1, check_scale);
  add_activation(properties, "silu", silu, gated_silu);
  add_activation(properties, "gelu", gelu, gated_gelu);
  add_on_shapes(properties, "copy", 1, [](Case& test, const Shape& shape) { check_copy(test, copy, shape, shape); });
  add_on_shapes(properties, "repeat", 1, check_repeat);
  add_on_shapes(properties, "concat", 1, check_concat);
}

}  // namespace quern::test
