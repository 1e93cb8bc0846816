// matmul and expert_matmul.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "quern/products.h"
#include "selftest/operations/product_tolerance.h"
#include "selftest/operations/properties.h"
#include "selftest/random_weights.h"

namespace quern::test {
namespace {

// What the reference can do in a few milliseconds.
constexpr int64_t kUsualWeights = 200'000, kUsualTerms = 8'000'000, kUsualElements = 150'000;

class Packed {
 public:
  Packed(Case& test, const BlockArray& blocks)
      : on_device_(test.random.one_in(2) ? blocks.on_host : blocks.on_device, test.device(), test.workbench().stream()),
        on_reference_(blocks.on_reference, blocks.on_reference.device) {}

  const Weights& operator()(const Side& side) const { return side.is_reference ? on_reference_ : on_device_; }

 private:
  Weights on_device_, on_reference_;
};

// Rows of their own size. Some have outliers, and some have only values that rounding keeps, which leaves the
// tolerance to the sums and the weights.
Array& activations(Case& test, const Shape& shape) {
  const auto value = [&test, columns = columns_of(shape), size = 0.0, kind = int64_t{0}](int64_t i) mutable {
    Random& random = test.random;
    if (i % columns == 0) size = std::exp2(random.between(-6, 4)), kind = random.between(0, 15);
    if (kind < 6) return size * static_cast<double>(random.between(-1, 1));
    if (kind == 6) return 0.0;
    return size * random.normal() * (kind == 7 && random.one_in(200) ? 500 : 1);
  };
  return test.array("x", Role::kRowsInput, test.float_type(), shape, value);
}

// All of a product but the rule that gives each row of the output its matrix and its input.
struct Product {
  Product(Case& test, const BlockArray& blocks, Array& x, const Shape& out_shape, bool has_options = true)
      : blocks(blocks),
        weights(test, blocks),
        x(x),
        accumulate(has_options && test.random.one_in(3)),
        out(accumulate ? test.array("out, to add to", Role::kUpdated, test.float_type(), out_shape, test.normal())
                       : test.output("out", has_options ? test.float_type() : DataType::kF32, out_shape)) {
    if (!has_options || !test.random.one_in(3)) return;
    const Shape each_matrix = without_columns(blocks.on_device.shape);
    bias = &test.input("bias", test.random.one_in(2) ? each_matrix : Shape{columns_of(out_shape)}, test.normal());
  }

  [[nodiscard]] MatmulOptions options(const Side& on) const { return {on(bias), accumulate}; }

  // sources(row of the output) gives the numbers of its matrix and of its row of x.
  void expect_right(Case& test, const std::function<std::pair<int64_t, int64_t>(int64_t)>& sources) const {
    const ProductNoise noise(test.device(), blocks.on_reference, x.given);
    const int64_t rows = columns_of(out.shape);
    test.expect_noise(out, [&](int64_t i) {
      const auto [matrix, input] = sources(i / rows);
      const double added = (accumulate ? std::abs(out.given[i]) : 0) + std::abs(out.expected[i]);
      return noise.deviation(matrix * rows + i % rows, input) + kUnitError * added;
    });
  }

  BlockArray blocks;
  Packed weights;
  Array& x;
  bool accumulate;
  Array& out;
  const Array* bias = nullptr;
};

// The size of the dimension that is `back` from the end, where missing ones count as 1.
int64_t size_from_end(const Shape& shape, int back) { return back <= shape.rank ? shape[shape.rank - back] : 1; }

void expect_matmul(Case& test, const Product& product) {
  const Shape &x = product.x.shape, &weights = product.blocks.on_device.shape;
  product.expect_right(test, [&](int64_t row) {
    const int64_t batch = row / size_from_end(x, 2);
    const auto shared = [&](int64_t index, int back) {
      return index / (size_from_end(x, back) / size_from_end(weights, back));
    };
    const int64_t inner = size_from_end(x, 3);
    return std::pair(shared(batch / inner, 4) * size_from_end(weights, 3) + shared(batch % inner, 3), row);
  });
}

void check_matmul(Case& test, const Product& product) {
  test.run([&](const Side& on) {
    matmul(product.weights(on), on(product.x), on(product.out), product.options(on), on.stream);
  });
  expect_matmul(test, product);
}

void check_matmul(Case& test, Format format, const Shape& weights, const Shape& inputs) {
  const BlockArray blocks = random_blocks(test, format, weights);
  Array& x = activations(test, inputs);
  check_matmul(test, {test, blocks, x, with_columns(inputs, size_from_end(weights, 2))});
}

struct MatrixSize {
  int64_t rows, columns;
};

// For so many matrices, and so many rows of output.
MatrixSize random_size(Case& test, Format format, int64_t matrices, int64_t tokens) {
  Random& random = test.random;
  const int block = format_info(format).block_weights;
  const int64_t weights = std::min(kUsualWeights / matrices, kUsualTerms / (tokens + 1));
  const int64_t widest = std::min<int64_t>({20'000, weights / 3, 2 * kUsualElements / (tokens + 1)});
  const int64_t columns =
      random.one_in(60) ? 0 : block * std::max(random.size(widest / block), random.size(widest / block));
  const int64_t tallest = std::min(weights / (columns + 1), kUsualElements / (tokens + 1));
  return {random.one_in(60) ? 0 : std::max(random.size(tallest), random.size(tallest)), columns};
}

void check_random_matmul(Case& test, Format format) {
  Random& random = test.random;
  // Between each two of these, some kernel gives way to another.
  const auto [fewest, most] = test.in_turn<std::pair<int, int>>(
      {{1, 1}, {2, 4}, {5, 8}, {9, 9}, {10, 16}, {17, 32}, {33, 64}, {65, 128}, {129, 300}, {301, 2100}, {0, 1}});
  const int64_t tokens = random.pick<int64_t>({fewest, most, random.between(fewest, most)});
  std::vector<int64_t> weights, inputs;
  int64_t matrices = 1, batches = 1;
  for (int64_t left = tokens <= 128 && random.one_in(3) ? random.between(1, 2) : 0; left > 0; --left) {
    const int64_t own = random.pick({1, 2, 3});
    if (own > 1 || !weights.empty() || random.one_in(2)) weights.push_back(own);
    inputs.push_back(own * random.pick({1, 1, 2, 3}));
    matrices *= own, batches *= inputs.back();
  }
  const auto [rows, columns] = random_size(test, format, matrices, batches * tokens);
  if (tokens != 1 || !inputs.empty() || random.one_in(2)) inputs.push_back(tokens);
  inputs.push_back(columns);
  weights.insert(weights.end(), {rows, columns});
  check_matmul(test, format, Shape(weights), Shape(inputs));
}

// With one input set, each result is one weight, so that no average hides a wrong entry of a table.
void check_each_weight(Case& test, Format format) {
  const BlockArray blocks = every_code(test, format);
  const int64_t rows = blocks.on_device.shape[0], columns = blocks.on_device.shape[1];
  Array& x = test.input("x", {columns, columns}, [&](int64_t i) { return i / columns == i % columns; });
  const Product product(test, blocks, x, {columns, rows}, false);
  const auto piece = test.in_turn<int64_t>({4, 256, 32});
  test.note(fmt::format("{} tokens a call", piece));
  test.run([&](const Side& on) {
    const int64_t count = on.is_reference ? columns : piece;
    for (int64_t first = 0; first < columns; first += count) {
      matmul(product.weights(on), slice(on(x), 0, first, count), slice(on(product.out), 0, first, count), {},
             on.stream);
    }
  });
  expect_matmul(test, product);
}

// Weights of 1 and equal inputs, whose sums or scales are past the range of F16.
void check_large_sums(Case& test, Format format) {
  struct Sum {
    int64_t columns;
    double input;
  };
  const int64_t block = std::max(32, format_info(format).block_weights);
  const Sum sum = test.in_turn<Sum>({{4096, 20}, {block, 3000}, {block, 100'000}});
  const int64_t tokens = test.in_turn({1, 70});
  RandomWeights weights(0);
  const Matrix ones = weights.constant_matrix(format, 3, sum.columns, 1);
  const BlockArray blocks = test.blocks("ones", format, {ones.rows, ones.columns}, {ones.data, ones.bytes()});
  Array& x = test.array("x", Role::kInput, DataType::kF32, {tokens, sum.columns}, [&](int64_t) { return sum.input; });
  const Product product(test, blocks, x, {tokens, ones.rows}, false);
  test.run([&](const Side& on) { matmul(product.weights(on), on(x), on(product.out), {}, on.stream); });
  // Here all terms have the same three roundings, which don't average out.
  test.expect_near(product.out, [&](int64_t i) { return 3 * 0x1p-11 * product.out.expected[i]; });
}

// Rows that are no multiple of a tile, and too few to fill one.
void check_odd_sizes(Case& test, Format format) {
  const int block = format_info(format).block_weights;
  const auto [rows, least_columns, tokens] = test.in_turn<std::array<int64_t, 3>>(
      {{35, 96, 8}, {35, 192, 9}, {35, 576, 8}, {35, 96, 9}, {35, 192, 8}, {35, 576, 9}, {3, 96, 2}});
  const int64_t columns = (least_columns + block - 1) / block * block;
  test.set_style(Style::kDense);
  check_matmul(test, format, {rows, columns}, {tokens, columns});
}

// More tiles than a GPU has multiprocessors, and more than any cache of the CPU's kernels holds.
void check_large(Case& test) {
  const auto [rows, columns, tokens] = test.in_turn<std::array<int64_t, 3>>(
      {{17'001, 256, 3}, {530, 8448, 16}, {2200, 2048, 50}, {9000, 256, 260}, {1100, 512, 2060}});
  check_matmul(test, any_format(test), {rows, columns}, {tokens, columns});
}

// It spoils its own token, and no other.
void check_nan_input(Case& test) {
  const int64_t tokens = test.in_turn({3, 12, 40, 150}), rows = 40, columns = 512;
  const BlockArray blocks = random_blocks(test, any_format(test), {rows, columns});
  const int64_t spoilt = test.random.between(0, tokens * columns - 1);
  Array& x = test.array("x", Role::kOrderedInput, test.float_type(), {tokens, columns},
                        [&](int64_t i) { return i == spoilt ? NAN : test.random.normal(); });
  check_matmul(test, {test, blocks, x, {tokens, rows}});
}

struct Routing {
  int64_t experts, tokens, slots;
};

PerElement random_ids(Case& test, int64_t experts) {
  const int64_t favourite = test.random.between(0, experts - 1);
  const int64_t kind = test.random.between(0, 3);  // all equal, uneven, or even
  return [&random = test.random, experts, favourite, kind](int64_t) {
    if (kind == 0 || (kind == 1 && random.one_in(2))) return favourite;
    return kind == 1 ? experts - random.size(experts) : random.between(0, experts - 1);
  };
}

void check_experts(Case& test, Format format, Routing routing, MatrixSize size, bool has_bad_id = false) {
  const int64_t tokens = routing.tokens, slots = routing.slots;
  const BlockArray blocks = random_blocks(test, format, {routing.experts, size.rows, size.columns});
  const auto inputs = test.random.pick<Shape>({{tokens, slots, size.columns},
                                               {tokens, slots, size.columns},
                                               {tokens, 1, size.columns},
                                               {tokens, size.columns}});
  Array& x = activations(test, inputs);
  Array& ids = test.ids("ids", {tokens, slots}, random_ids(test, routing.experts));
  const Product product(test, blocks, x, {tokens, slots, size.rows});
  const auto call = [&](const Side& on) {
    expert_matmul(product.weights(on), on(x), on(ids), on(product.out), product.options(on), on.stream);
  };
  if (has_bad_id) {
    const int64_t bad = test.random.between(0, tokens * slots - 1);
    test.spoil(ids, bad, bad_id(test, ids, routing.experts));
    if (!test.run_spoilt(call)) return;
    std::fill_n(&product.out.expected[bad * size.rows], size.rows, NAN);
  } else {
    test.run(call);
  }
  const bool is_shared = inputs.rank == 2 || inputs[1] == 1;
  product.expect_right(test, [&](int64_t row) {
    return std::pair(static_cast<int64_t>(ids.given[row]), is_shared ? row / slots : row);
  });
}

// More than 2^31 weights. Each expert starts a block after the one before, so that the blocks are those of just two
// matrices, which are the first expert and the last.
void check_huge_stack(Case& test) {
  constexpr int64_t kSize = 512, kLast = kSize * kSize / Q8_0::kBlockWeights, kSlots = 2;
  test.rig().require_memory(kLast * kLast * sizeof(Q8_0));
  test.set_style(Style::kDense);
  BlockArray blocks = random_blocks(test, Q8_0::kFormat, {2, kSize, kSize});
  blocks.on_device.shape.sizes[0] = kLast + 1;
  blocks.on_device.strides[0] = sizeof(Q8_0);
  blocks.on_host = blocks.on_device;  // which spares a GPU the transfer
  constexpr int64_t kTokens = 71;
  Array& x = activations(test, {kTokens, kSize});
  Array& ids = test.ids("ids", {kTokens, kSlots}, [&](int64_t i) { return i % 3 != 0; });
  test.renumber(ids, [](double id) { return id * kLast; });
  const Product product(test, blocks, x, {kTokens, kSlots, kSize}, false);
  test.run([&](const Side& on) {
    for (const int first : {0, 1}) {  // one token, and then many
      const auto part = [&](const Array& all) { return slice(on(all), 0, first, first == 0 ? 1 : kTokens - 1); };
      expert_matmul(product.weights(on), part(x), part(ids), part(product.out), {}, on.stream);
    }
  });
  product.expect_right(test,
                       [&](int64_t row) { return std::pair(static_cast<int64_t>(ids.given[row]), row / kSlots); });
}

void check_random_experts(Case& test, Format format) {
  Random& random = test.random;
  const auto most = test.in_turn<int64_t>({1, 8, 40, 600, 3, 150});
  const Routing routing{.experts = random.pick({1, 2, 5, 8, 33, 128}),
                        .tokens = random.one_in(40) ? 0 : random.between(most / 2 + 1, most),
                        .slots = random.pick({1, 2, 3, 8})};
  check_experts(test, format, routing, random_size(test, format, routing.experts, routing.tokens * routing.slots));
}

}  // namespace

void add_product_properties(Properties& properties) {
  for (const FormatInfo& info : all_formats()) {
    const auto add = [&](const char* operation, const char* suffix, int cases, void (*check)(Case&, Format)) {
      properties.push_back({operation, std::string(info.name) + suffix, cases,
                            [check, format = info.format](Case& test) { check(test, format); }});
    };
    add("matmul", "", 22, check_random_matmul);
    add("matmul", "_each_weight", 3, check_each_weight);
    add("matmul", "_large_sums", 6, check_large_sums);
    add("matmul", "_odd_sizes", 7, check_odd_sizes);
    add("expert_matmul", "", 12, check_random_experts);
  }
  const Format q8_0 = format_named("Q8_0");
  properties.push_back({"matmul", "many_rows", 2, [=](Case& test) {
                          check_matmul(test, q8_0, {kPastGridLimit, 32}, {test.in_turn({1, 17}), 32});
                        }});
  properties.push_back({"matmul", "many_tokens", 3, [=](Case& test) {
                          check_matmul(test, format_named("F16"), {3, 8}, many_rows(test, 8));
                        }});
  properties.push_back({"matmul", "large", 5, check_large});
  properties.push_back({"matmul", "nan_input", 16, check_nan_input});
  properties.push_back({"matmul", "huge_strides", 6, [](Case& test) {
                          const Shape inputs = far_apart(test, 256);
                          check_matmul(test, any_format(test), {35, 256}, inputs);
                        }});
  properties.push_back({"expert_matmul", "huge_strides", 4, [](Case& test) {
                          test.set_style(Style::kFar);
                          check_experts(test, any_format(test), {3, 2, test.in_turn({3, 40})}, {35, 256});
                        }});
  properties.push_back({"expert_matmul", "huge", 1, check_huge_stack});
  properties.push_back({"expert_matmul", "many_pairs", 2, [=](Case& test) {
                          const int64_t slots = test.in_turn({1, 8});
                          check_experts(test, format_named("F16"), {7, kPastGridLimit / slots, slots}, {3, 8});
                        }});
  properties.push_back({"expert_matmul", "bad_ids", 12, [=](Case& test) {
                          check_experts(test, q8_0, {5, test.in_turn({1, 6, 200}), 2}, {70, 96}, true);
                        }});
}

}  // namespace quern::test
