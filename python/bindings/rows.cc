// The operations of quern/operations.h.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings.h"
#include "quern/operations.h"

namespace quern::python {
namespace {

using namespace nb::literals;

// The narrowest float type that holds both. Integers are left for the operation to refuse.
DataType common_type(DataType a, DataType b) {
  if (a == b || is_integer(a) || is_integer(b)) return is_integer(a) ? b : a;
  return a == DataType::kF64 || b == DataType::kF64 ? DataType::kF64 : DataType::kF32;
}

Shape common_shape(const Call& call, const Shape& a, const Shape& b) {
  Extents sizes = lifted(a).sizes;
  const Shape other = lifted(b);
  for (int i = 0; i < kMaxRank; ++i) {
    if (sizes[i] == 1) sizes[i] = other[i];
    if (other[i] != 1 && other[i] != sizes[i]) {
      call.arguments().refuse("the shapes {} and {} don't broadcast together", to_string(a), to_string(b));
    }
  }
  return Shape(std::span(sizes).last(std::max(a.rank, b.rank)));
}

// Calls work(x, out, stream) for an operation whose result is like its input.
template <class Work>
Array map(Call call, const char* name, const Array& x, const Array& out, const Work& work,
          nb::handle dtype = nb::none()) {
  const ConstTensor input = call.input(name, x);
  const Tensor output = call.output("out", out, {x, input.shape, input.type}, dtype);
  return call.run([&](Stream stream) { work(input, output, stream); });
}

void bind_blocks(nb::module_& module) {
  def_operation(
      module, "dequantize", "The weights, in float32 by default, in an array like that of the blocks.",
      [](const BlockArray& blocks, const DType& dtype, const AnyArray& out, const DeviceName& device) {
        Call call("dequantize", device);
        const Blocks source = call.blocks("blocks", blocks);
        const Tensor output = call.output("out", out, {blocks.data, source.shape, DataType::kF32}, dtype);
        return Untyped(call.run([&](Stream stream) { dequantize(source, output, stream); }));
      },
      "blocks"_a, nb::kw_only(), or_none("dtype"));

  def_operation(
      module, "get_rows", "table[ids], in float32 by default.",
      [](const BlockArray& table, const Array& ids, const DType& dtype, const Array& out, const DeviceName& device) {
        Call call("get_rows", device);
        const Blocks source = call.blocks("table", table);
        const ConstTensor picks = call.input("ids", ids);
        call.arguments().require_rank("ids", picks.shape, 0, kMaxRank - 1);
        const Shape shape = with_last(picks.shape, lifted(source.shape)[3]);
        const Tensor output = call.output("out", out, {ids, shape, DataType::kF32}, dtype);
        return call.run([&](Stream stream) { get_rows(source, picks, output, stream); });
      },
      "table"_a, "ids"_a, nb::kw_only(), or_none("dtype"));
}

RopeLayout layout_named(const Call& call, std::string_view name) {
  if (name == "adjacent") return RopeLayout::kAdjacent;
  if (name == "half_split") return RopeLayout::kHalfSplit;
  call.arguments().refuse("the layout is '{}', but must be 'adjacent' or 'half_split'", name);
}

void bind_rope(nb::module_& module) {
  const Yarn yarn;
  nb::class_<Yarn>(module, "Yarn", "YaRN's blend of scaled and unscaled frequencies, for rope().")
      .def(nb::init<int64_t, float, float, std::optional<float>, bool>(), "original_context"_a, nb::kw_only(),
           or_float("beta_fast", yarn.beta_fast), or_float("beta_slow", yarn.beta_slow), or_none("magnitude"),
           "whole_pairs"_a = yarn.whole_pairs);

  const RopeOptions defaults;
  def_operation(
      module, "rope", "Rotates x [..., tokens, heads, head_size], in pairs that are 'adjacent' or 'half_split'.",
      [](const Array& x, const AnyArray& positions, std::string_view layout, std::optional<int64_t> rotated, float base,
         float scaling, const std::optional<Yarn>& yarn, const AnyArray& frequency_factors, const Array& out,
         const DeviceName& device) {
        Call call("rope", device);
        const ConstTensor places = call.input("positions", positions);
        const RopeOptions options{layout_named(call, layout),
                                  rotated,
                                  base,
                                  scaling,
                                  yarn,
                                  call.optional("frequency_factors", frequency_factors)};
        return map(std::move(call), "x", x, out,
                   [&](auto& input, auto& output, Stream stream) { rope(input, places, output, options, stream); });
      },
      "x"_a, "positions"_a, nb::kw_only(), "layout"_a = "adjacent", or_none("rotated"), or_float("base", defaults.base),
      or_float("scaling", defaults.scaling), or_none("yarn"), or_none("frequency_factors"));
}

void bind_scores(nb::module_& module) {
  def_operation(
      module, "causal_mask", "Hides the keys after each query in [..., queries, keys]. Query q is at past + q.",
      [](const Array& scores, int64_t past, const Array& out, const DeviceName& device) {
        return map(Call("causal_mask", device), "scores", scores, out,
                   [&](auto& input, auto& output, Stream stream) { causal_mask(input, past, output, stream); });
      },
      "scores"_a, nb::kw_only(), "past"_a = 0);

  def_operation(
      module, "alibi", "Adds -slope * distance to [..., heads, queries, keys].",
      [](const Array& scores, float max_bias, int64_t past, const Array& out, const DeviceName& device) {
        return map(Call("alibi", device), "scores", scores, out,
                   [&](auto& input, auto& output, Stream stream) { alibi(input, max_bias, past, output, stream); });
      },
      "scores"_a, "max_bias"_a, nb::kw_only(), "past"_a = 0);

  def_operation(
      module, "softmax", "Over each row of scale * scores + mask + ALiBi. A row of -infinity gives zeros.",
      [](const Array& scores, float scale, const AnyArray& mask, float alibi_max_bias, int64_t past, const Array& out,
         const DeviceName& device) {
        Call call("softmax", device);
        const SoftmaxOptions options{scale, call.optional("mask", mask), alibi_max_bias, past};
        return map(std::move(call), "scores", scores, out,
                   [&](auto& input, auto& output, Stream stream) { softmax(input, output, options, stream); });
      },
      "scores"_a, nb::kw_only(), "scale"_a = 1.0, or_none("mask"), "alibi_max_bias"_a = 0.0, "past"_a = 0);
}

void bind_norm(nb::module_& module, const char* name, const char* summary, decltype(&rms_norm) norm) {
  def_operation(
      module, name, summary,
      [=](const Array& x, const AnyArray& gain, const AnyArray& bias, float epsilon, const Array& out,
          const DeviceName& device) {
        Call call(name, device);
        const NormOptions options{epsilon, call.optional("gain", gain), call.optional("bias", bias)};
        return map(std::move(call), "x", x, out,
                   [&](auto& input, auto& output, Stream stream) { norm(input, output, options, stream); });
      },
      "x"_a, or_none("gain"), or_none("bias"), nb::kw_only(), or_float("epsilon", NormOptions{}.epsilon));
}

void bind_unary(nb::module_& module, const char* name, const char* summary, decltype(&silu) operation) {
  def_operation(
      module, name, summary,
      [=](const Array& x, const Array& out, const DeviceName& device) {
        return map(Call(name, device), "x", x, out, operation);
      },
      "x"_a, nb::kw_only());
}

void bind_binary(nb::module_& module, const char* name, const char* summary, decltype(&add) operation,
                 const char* first = "a", const char* second = "b") {
  def_operation(
      module, name, summary,
      [=](const Array& a, const AnyArray& b, const Array& out, const DeviceName& device) {
        Call call(name, device);
        const ConstTensor left = call.input(first, a);
        const ConstTensor right = call.input(second, b);
        const Pattern pattern{a, common_shape(call, left.shape, right.shape), common_type(left.type, right.type)};
        const Tensor output = call.output("out", out, pattern);
        return call.run([&](Stream stream) { operation(left, right, output, stream); });
      },
      nb::arg(first), nb::arg(second), nb::kw_only());
}

void bind_arithmetic(nb::module_& module) {
  bind_norm(module, "rms_norm", "x / sqrt(mean(x * x) + epsilon) * gain + bias, over each row.", rms_norm);
  bind_norm(module, "layer_norm", "rms_norm() of each row less its mean.", layer_norm);
  bind_binary(module, "add", "a + b, broadcast.", add);
  bind_binary(module, "mul", "a * b, broadcast.", mul);
  bind_binary(module, "div", "a / b, broadcast.", div);
  def_operation(
      module, "scale", "x * factor",
      [](const Array& x, float factor, const Array& out, const DeviceName& device) {
        return map(Call("scale", device), "x", x, out,
                   [&](auto& input, auto& output, Stream stream) { scale(input, factor, output, stream); });
      },
      "x"_a, "factor"_a, nb::kw_only());
  bind_unary(module, "silu", "x * sigmoid(x)", silu);
  bind_unary(module, "gelu", "GELU in its tanh form.", gelu);
  bind_binary(module, "gated_silu", "silu(gate) * up", gated_silu, "gate", "up");
  bind_binary(module, "gated_gelu", "gelu(gate) * up", gated_gelu, "gate", "up");
}

Array join(const std::vector<Array>& parts, int dimension, const Array& out, const DeviceName& device) {
  Call call("concat", device);
  if (parts.empty()) call.arguments().refuse("there are no parts");
  std::vector<ConstTensor> inputs;
  inputs.reserve(parts.size());
  for (const Array& part : parts) inputs.push_back(call.input("a part", part, 1));

  Pattern pattern{parts[0], inputs[0].shape, inputs[0].type};
  const int rank = pattern.shape.rank;
  call.arguments().require_within("dimension", dimension, -rank, rank - 1);
  const int axis = (dimension + rank) % rank;
  for (const ConstTensor& input : std::span(inputs).subspan(1)) {
    pattern.shape.sizes[axis] += input.shape[axis];
    pattern.shape = Shape(std::span(pattern.shape.sizes).first(rank));  // refuses the sum before it can wrap
    pattern.type = common_type(pattern.type, input.type);
  }
  const Tensor output = call.output("out", out, pattern);
  return call.run([&](Stream stream) { concat(inputs, dimension, output, stream); });
}

void bind_copies(nb::module_& module) {
  def_operation(
      module, "copy", "A dense copy, or one into `out`. It converts between float types.",
      [](const Array& x, const DType& dtype, const Array& out, const DeviceName& device) {
        return map(Call("copy", device), "x", x, out, copy, dtype);
      },
      "x"_a, nb::kw_only(), or_none("dtype"));

  def_operation(
      module, "repeat", "Tiles x to a shape whose dimensions are multiples of its own.",
      [](const Array& x, const std::vector<int64_t>& shape, const Array& out, const DeviceName& device) {
        Call call("repeat", device);
        const ConstTensor input = call.input("x", x);
        const Tensor output = call.output("out", out, {x, Shape(shape), input.type});
        call.arguments().require_shape("out", output.shape, Shape(shape));
        return call.run([&](Stream stream) { repeat(input, output, stream); });
      },
      "x"_a, "shape"_a, nb::kw_only());

  def_operation(module, "concat", "Joins the parts along a dimension.", join, "parts"_a, "dimension"_a = 0,
                nb::kw_only());
}

void bind_selection(nb::module_& module) {
  using Pair = std::pair<Array, Array>;
  def_operation(
      module, "top_k", "Each row's k highest values and their indexes. Ties go to the lowest index.",
      [](const Array& x, int64_t k, const std::optional<Pair>& out, const DeviceName& device) {
        Call call("top_k", device);
        const ConstTensor input = call.input("x", x, 1);
        call.arguments().require_within("k", k, 0, lifted(input.shape)[3]);
        const Shape shape = with_last(without_last(input.shape), k);
        const Pair given = out.value_or(Pair(nb::none(), nb::none()));
        const Tensor values = call.output("values", given.first, {x, shape, input.type});
        const Tensor indexes = call.output("indexes", given.second, {x, shape, DataType::kI64});
        call.arguments().require_shape("values", values.shape, shape);
        return Pair(call.run([&](Stream stream) { top_k(input, values, indexes, stream); }), call.result(1));
      },
      "x"_a, "k"_a, nb::kw_only());

  def_operation(
      module, "argmax", "The index of each row's highest value. Ties go to the lowest index.",
      [](const Array& x, const Array& out, const DeviceName& device) {
        Call call("argmax", device);
        const ConstTensor input = call.input("x", x, 1);
        const Tensor indexes = call.output("out", out, {x, without_last(input.shape), DataType::kI64});
        return call.run([&](Stream stream) { argmax(input, indexes, stream); });
      },
      "x"_a, nb::kw_only());
}

}  // namespace

void bind_rows(nb::module_& module) {
  bind_blocks(module);
  bind_rope(module);
  bind_scores(module);
  bind_arithmetic(module);
  bind_copies(module);
  bind_selection(module);
}

}  // namespace quern::python
