// The operations that bandwidth limits.
#include <fmt/core.h>

#include "benchmark/bench.h"
#include "quern/operations.h"

namespace quern::benchmark {
namespace {

constexpr int64_t kColumns = 4096, kHeads = 32;

Workload moving(double bytes, const std::function<void()>& call, Limit traffic = kCopy) {
  return {.bytes = bytes, .traffic = traffic, .call = [call](int) { call(); }};
}

// Large tensors of one type.
class Rows {
 public:
  Rows(Bench& bench, DataType type) : bench_(bench), data_(bench.data()), type_(type), stream_(bench.stream()) {}

  void measure_arithmetic() {
    using Binary = void (*)(const ConstTensor&, const ConstTensor&, const Tensor&, Stream);
    const auto binary = [&](const char* name, Binary operation, const char* layout, const Shape& other) {
      measure(name, layout, rows_of(kColumns), [&](const Tensor& a, const Tensor& out) {
        const Tensor b = data_.input(type_, other, 1);
        return moving(2 * bytes_of(a) + bytes_of(b), [=, this] { operation(a, b, out, stream_); });
      });
    };
    for (const auto& [name, operation] : {std::pair<const char*, Binary>{"add", add}, {"mul", mul}, {"div", div}}) {
      binary(name, operation, "", rows_of(kColumns));
      binary(name, operation, "one row", {kColumns});
    }
    binary("mul", mul, "one column", {rows_of(kColumns)[0], 1});
    unary("scale", "", rows_of(kColumns), [this](auto& x, auto& out) { scale(x, 0.3F, out, stream_); });
    unary("silu", "", rows_of(kColumns), [this](auto& x, auto& out) { silu(x, out, stream_); });
    unary("gelu", "", rows_of(kColumns), [this](auto& x, auto& out) { gelu(x, out, stream_); });
    binary("gated_silu", gated_silu, "", rows_of(kColumns));
    binary("gated_gelu", gated_gelu, "", rows_of(kColumns));
  }

  void measure_copies() {
    const Shape shape = rows_of(kColumns);
    const int64_t rows = shape[0];
    const auto copy_view = [&](const char* layout, const Shape& view, const Extents& strides) {
      unary("copy", layout, view, [=, this](Tensor x, auto& out) { x.strides = strides, copy(x, out, stream_); });
    };
    copy_view("", shape, shape.dense_strides());
    copy_view("transposed", shape, {1, rows});
    copy_view("heads first", {kHeads, rows, kColumns / kHeads}, {kColumns / kHeads, kColumns, 1});
    const DataType other = type_ == DataType::kF32 ? DataType::kF16 : DataType::kF32;
    measure("copy", fmt::format("to {}", name_of(other)), shape, [&](const Tensor& x, const Tensor&) {
      const Tensor out = data_.output(other, shape);
      return moving(bytes_of(x) + bytes_of(out), [=, this] { copy(x, out, stream_); });
    });
    measure("repeat", "4 times", {rows / 4, 4, kColumns}, [&](const Tensor&, const Tensor& out) {
      const Tensor x = data_.input(type_, {rows / 4, 1, kColumns});
      return moving(bytes_of(x) + bytes_of(out), [=, this] { repeat(x, out, stream_); });
    });
    for (const int dimension : {0, 1}) {
      measure("concat", dimension == 0 ? "rows" : "columns", shape, [&](const Tensor&, const Tensor& out) {
        Shape half = shape;
        half.sizes[dimension] /= 2;
        const std::array<ConstTensor, 2> parts = {data_.input(type_, half, 0), data_.input(type_, half, 1)};
        return moving(2 * bytes_of(out), [=, this] { concat(parts, dimension, out, stream_); });
      });
    }
  }

  void measure_norms() {
    for (const auto operation : {rms_norm, layer_norm}) {
      for (const int64_t columns : {128, 768, 4096, 16'384}) {
        const char* name = operation == rms_norm ? "rms_norm" : "layer_norm";
        measure(name, width(columns), rows_of(columns), [&](const Tensor& x, const Tensor& out) {
          NormOptions options{.gain = data_.input(type_, {columns}, 1)};
          if (operation == layer_norm) options.bias = options.gain;
          return moving(2 * bytes_of(x), [=, this] { operation(x, out, options, stream_); });
        });
      }
    }
  }

  void measure_scores() {
    for (const int64_t columns : {128, 1000, 4096, 32'768, 151'936}) {
      unary("softmax", width(columns), rows_of(columns), [this](auto& x, auto& out) { softmax(x, out, {}, stream_); });
    }
    const int64_t queries = rows_of(kColumns)[0] / kHeads, past = kColumns - queries;
    const Shape scores{kHeads, queries, kColumns};
    measure("softmax", "mask and ALiBi", scores, [&](const Tensor& x, const Tensor& out) {
      const Tensor mask = data_.input(type_, {queries, kColumns}, 1);
      return moving(2 * bytes_of(x) + bytes_of(mask), [=, this] { softmax(x, out, {0.125F, mask, 8, past}, stream_); });
    });
    unary("causal_mask", "", scores, [=, this](auto& x, auto& out) { causal_mask(x, past, out, stream_); });
    unary("alibi", "", scores, [=, this](auto& x, auto& out) { alibi(x, 8, past, out, stream_); });
  }

  void measure_rope() {
    const auto rotate = [&](const char* variant, int64_t heads, int64_t head_size, const RopeOptions& options) {
      const int64_t tokens = rows_of(heads * head_size)[0];
      measure("rope", variant, {tokens, heads, head_size}, [&](const Tensor& x, const Tensor& out) {
        const Tensor positions = data_.ids(shuffled(tokens), {tokens});
        return moving(2 * bytes_of(x), [=, this] { rope(x, positions, out, options, stream_); });
      });
    };
    rotate("adjacent 32x128", 32, 128, {});
    rotate("half-split 32x128", 32, 128, {.layout = RopeLayout::kHalfSplit});
    rotate("YaRN 8x64", 8, 64, {.layout = RopeLayout::kHalfSplit, .scaling = 32, .yarn = Yarn{4096}});
    rotate("partial 32x80", 32, 80, {.layout = RopeLayout::kHalfSplit, .rotated = 32});
  }

  void measure_ranks() {
    for (const auto& [columns, count] : {std::pair<int64_t, int64_t>{128, 8}, {151'936, 40}}) {
      const Shape shape = rows_of(columns), kept{shape[0], count};
      measure("top_k", fmt::format("{} of {}", count, columns), shape, [&](const Tensor& x, const Tensor&) {
        const Tensor values = data_.output(type_, kept), indexes = data_.output(DataType::kI32, kept, 1);
        const double bytes = bytes_of(x) + bytes_of(values) + bytes_of(indexes);
        return moving(
            bytes, [=, this] { top_k(x, values, indexes, stream_); }, kRead);
      });
      measure("argmax", width(columns), shape, [&](const Tensor& x, const Tensor&) {
        const Tensor indexes = data_.output(DataType::kI32, {shape[0]});
        return moving(
            bytes_of(x) + bytes_of(indexes), [=, this] { argmax(x, indexes, stream_); }, kRead);
      });
    }
  }

  void measure_blocks(const FormatInfo& info) {
    const Shape shape = rows_of(kColumns);
    for (const bool has_ids : {false, true}) {
      const std::string name =
          fmt::format("{} {} to {}", has_ids ? "get_rows" : "dequantize", info.name, name_of(type_));
      bench_.measure(name, [&] {
        const Blocks blocks = data_.blocks(info.format, shape);
        const Tensor out = data_.output(type_, shape), ids = data_.ids(shuffled(shape[0]), {shape[0]});
        return moving(static_cast<double>(info.bytes(shape.elements())) + bytes_of(out),
                      [=, this] { has_ids ? get_rows(blocks, ids, out, stream_) : dequantize(blocks, out, stream_); });
      });
    }
  }

 private:
  static std::string width(int64_t columns) { return fmt::format("width {}", columns); }
  [[nodiscard]] Shape rows_of(int64_t columns) const {
    return {bench_.large_bytes() / size_of(type_) / columns, columns};
  }

  void measure(const char* operation, const std::string& variant, const Shape& shape,
               const std::function<Workload(const Tensor& x, const Tensor& out)>& make) {
    bench_.measure(fmt::format("{} {}{}{}", operation, name_of(type_), variant.empty() ? "" : " ", variant),
                   [&] { return make(data_.input(type_, shape), data_.output(type_, shape)); });
  }

  void unary(const char* operation, const std::string& variant, const Shape& shape,
             const std::function<void(const Tensor& x, const Tensor& out)>& call) {
    measure(operation, variant, shape,
            [&](const Tensor& x, const Tensor& out) { return moving(2 * bytes_of(x), [=] { call(x, out); }); });
  }

  Bench& bench_;
  Data& data_;
  DataType type_;
  Stream stream_;
};

}  // namespace

void measure_rows(Bench& bench) {
  std::array both = {Rows(bench, DataType::kF16), Rows(bench, DataType::kF32)};
  for (const auto family : {&Rows::measure_arithmetic, &Rows::measure_copies, &Rows::measure_norms,
                            &Rows::measure_scores, &Rows::measure_rope, &Rows::measure_ranks}) {
    for (Rows& rows : both) (rows.*family)();
  }
  for (const FormatInfo& info : all_formats()) {
    for (Rows& rows : both) rows.measure_blocks(info);
  }
}

}  // namespace quern::benchmark
