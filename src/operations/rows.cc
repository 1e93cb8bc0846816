// The functions of quern/operations.h.
#include <algorithm>
#include <cmath>

#include "backends/operations.h"
#include "operations/arguments.h"

namespace quern {
namespace {

bool is_empty(const Tensor& out) { return out.shape.elements() == 0; }

const RowOperations& backend(const Tensor& out) { return operations_of(out.device).rows; }

// The input and output of an operation that keeps the shape, and so may work in place.
struct Mapping {
  Tensor out;
  ConstTensor x;

  Mapping(Arguments& arguments, const char* name, const ConstTensor& input, const Tensor& output, int least_rank,
          Holds holds = Holds::kNumbers)
      : out(arguments.output("out", output, holds)), x(arguments.input(name, input, holds, &out)) {
    arguments.require_rank(name, input.shape, least_rank);
    arguments.require_shape("out", output.shape, input.shape);
  }
};

struct Operand {
  const char* name = nullptr;
  const ConstTensor* tensor = nullptr;
};

void elementwise(const char* operation, Arithmetic arithmetic, Operand a, Operand b, const Tensor& out, Stream stream,
                 float factor = 1) {
  Arguments arguments(operation, out.device);
  const Tensor result = arguments.output("out", out);
  const auto broadcast = [&](Operand operand) -> ConstTensor {
    if (operand.tensor == nullptr) return {nullptr, result.type, result.shape, result.device, {}};
    return arguments.broadcast(operand.name, *operand.tensor, out.shape, Holds::kNumbers, &result);
  };
  const ElementwiseCall call{arithmetic, broadcast(a), broadcast(b), factor, result};
  if (!is_empty(out)) backend(out).elementwise(call, stream);
}

enum class ScoresKind { kCausalMask, kAlibi, kSoftmax };

void adjust_scores(const char* operation, ScoresKind kind, const ConstTensor& scores, const Tensor& out,
                   SoftmaxOptions options, Stream stream) {
  Arguments arguments(operation, out.device);
  const Mapping views(arguments, "scores", scores, out, kind == ScoresKind::kSoftmax ? 1 : 2);
  arguments.require_finite("scale", options.scale);
  arguments.require_not_negative(kind == ScoresKind::kAlibi ? "max_bias" : "alibi_max_bias", options.alibi_max_bias);
  arguments.require_within("past", options.past, 0, kMaxCount);
  if (options.mask) options.mask = arguments.broadcast("mask", *options.mask, out.shape);
  if (is_empty(out)) return;
  backend(out).scores({views.x, options, kind == ScoresKind::kCausalMask, kind == ScoresKind::kSoftmax, views.out},
                      stream);
}

void norm(const char* operation, NormKind kind, const ConstTensor& x, const Tensor& out, NormOptions options,
          Stream stream) {
  Arguments arguments(operation, out.device);
  const Mapping views(arguments, "x", x, out, 1);
  const Shape row{views.x.shape[3]};
  arguments.require_not_negative("epsilon", options.epsilon);
  if (options.gain) options.gain = arguments.shaped("gain", *options.gain, row);
  if (options.bias) options.bias = arguments.shaped("bias", *options.bias, row);
  if (!is_empty(out)) backend(out).norm({kind, views.x, options, views.out}, stream);
}

Yarn completed(const Arguments& arguments, Yarn yarn, const RopeOptions& options) {
  if (options.base <= 1) arguments.refuse("base is {}, but YaRN needs more than 1", options.base);
  arguments.require_within("YaRN's original_context", yarn.original_context, 1, kMaxCount);
  arguments.require_positive("YaRN's beta_fast", yarn.beta_fast);
  arguments.require_positive("YaRN's beta_slow", yarn.beta_slow);
  if (yarn.beta_fast < yarn.beta_slow) {
    arguments.refuse("YaRN's beta_fast is {}, which is below its beta_slow, {}", yarn.beta_fast, yarn.beta_slow);
  }
  if (!yarn.magnitude) yarn.magnitude = static_cast<float>(1 + std::log(std::max<double>(options.scaling, 1)) / 10);
  arguments.require_finite("YaRN's magnitude", *yarn.magnitude);
  return yarn;
}

RopeOptions completed(const Arguments& arguments, RopeOptions options, int64_t head_size) {
  if (options.layout != RopeLayout::kAdjacent && options.layout != RopeLayout::kHalfSplit) {
    arguments.refuse("there is no layout {}", static_cast<int>(options.layout));
  }
  const int64_t rotated = options.rotated.value_or(head_size);
  options.rotated = rotated;
  arguments.require_within("rotated", rotated, 0, head_size);
  if (rotated % 2 != 0) arguments.refuse("{} elements of a head are to be rotated, but they turn in pairs", rotated);
  arguments.require_positive("base", options.base);
  arguments.require_positive("scaling", options.scaling);
  if (options.yarn) options.yarn = completed(arguments, *options.yarn, options);
  if (options.frequency_factors) {
    options.frequency_factors = arguments.shaped("frequency_factors", *options.frequency_factors, {rotated / 2});
  }
  return options;
}

void require_convertible(const Arguments& arguments, const char* name, DataType from, DataType to) {
  if (from != to && (is_integer(from) || is_integer(to))) {
    arguments.refuse("{} is {} and out is {}, but only floats are converted", name, name_of(from), name_of(to));
  }
}

// Calls visit(part, its place in the output) with lifted views, once the part is checked.
template <class Visitor>
void for_each_part(const Arguments& arguments, std::span<const ConstTensor> parts, int rank, int dimension,
                   const Tensor& out, const Visitor& visit) {
  const int axis = kMaxRank - rank + dimension;
  int64_t start = 0;
  for (const ConstTensor& part : parts) {
    Tensor place = out;
    const int64_t size = std::clamp<int64_t>(part.shape[dimension], 0, out.shape[axis] - start);
    place.shape.sizes[axis] = size;
    if (!is_empty(place))
      place.data = static_cast<std::byte*>(out.data) + start * out.strides[axis] * size_of(out.type);
    if (size == 1) place.strides[axis] = axis == kMaxRank - 1 ? 1 : 0;

    const ConstTensor view = arguments.input("a part", part, Holds::kEither, &place);
    require_convertible(arguments, "a part", part.type, out.type);
    if (part.shape.rank != rank || view.shape != place.shape) {
      arguments.refuse("part {} has the shape {}, which doesn't fit at {} along dimension {} of {}",
                       &part - parts.data(), to_string(part.shape), start, dimension,
                       to_string(Shape(std::span(out.shape.sizes).last(rank))));
    }
    visit(view, place);
    start += size;
  }
  if (start != out.shape[axis]) {
    arguments.refuse("the parts add up to {} along dimension {}, but out has {}", start, dimension, out.shape[axis]);
  }
}

void select_highest(const Arguments& arguments, const TopKCall& call, Stream stream) {
  const int64_t columns = call.x.shape[3];
  const int64_t k = call.indexes.shape[3];
  if (is_empty(call.indexes)) return;
  if (k > columns) arguments.refuse("x has {} columns, which is fewer than the {} to be picked", columns, k);
  if (columns > kMaxCount) arguments.refuse("x has {} columns, but the most is {}", columns, kMaxCount);
  backend(call.indexes).top_k(call, stream);
}

}  // namespace

void dequantize(const Blocks& blocks, const Tensor& out, Stream stream) {
  Arguments arguments("dequantize", out.device);
  const Tensor result = arguments.output("out", out);
  const Blocks source = arguments.input("blocks", blocks);
  arguments.require_shape("out", out.shape, blocks.shape);
  if (!is_empty(out)) backend(out).dequantize(source, result, stream);
}

void get_rows(const Blocks& table, const ConstTensor& ids, const Tensor& out, Stream stream) {
  Arguments arguments("get_rows", out.device);
  const Tensor result = arguments.output("out", out);
  const Blocks source = arguments.input("table", table);
  const ConstTensor picks = arguments.input("ids", ids, Holds::kIndexes);
  arguments.require_rank("table", table.shape, 2, 2);
  arguments.require_rank("ids", ids.shape, 0, kMaxRank - 1);
  arguments.require_shape("out", out.shape, with_last(ids.shape, table.shape[1]));
  if (is_empty(out)) return;
  arguments.require_ids(picks, table.shape[0], "rows");
  backend(out).get_rows(source, picks, result, stream);
}

void rope(const ConstTensor& x, const ConstTensor& positions, const Tensor& out, const RopeOptions& options,
          Stream stream) {
  Arguments arguments("rope", out.device);
  const Mapping views(arguments, "x", x, out, 3);
  const Shape tokens = without_last(without_last(x.shape));
  const RopeCall call{views.x, arguments.broadcast("positions", positions, tokens, Holds::kIndexes),
                      completed(arguments, options, views.x.shape[3]), views.out};
  if (!is_empty(out)) backend(out).rope(call, stream);
}

void causal_mask(const ConstTensor& scores, int64_t past, const Tensor& out, Stream stream) {
  adjust_scores("causal_mask", ScoresKind::kCausalMask, scores, out, {.past = past}, stream);
}

void alibi(const ConstTensor& scores, float max_bias, int64_t past, const Tensor& out, Stream stream) {
  adjust_scores("alibi", ScoresKind::kAlibi, scores, out, {.alibi_max_bias = max_bias, .past = past}, stream);
}

void softmax(const ConstTensor& scores, const Tensor& out, const SoftmaxOptions& options, Stream stream) {
  adjust_scores("softmax", ScoresKind::kSoftmax, scores, out, options, stream);
}

void rms_norm(const ConstTensor& x, const Tensor& out, const NormOptions& options, Stream stream) {
  norm("rms_norm", NormKind::kRms, x, out, options, stream);
}

void layer_norm(const ConstTensor& x, const Tensor& out, const NormOptions& options, Stream stream) {
  norm("layer_norm", NormKind::kLayer, x, out, options, stream);
}

void add(const ConstTensor& a, const ConstTensor& b, const Tensor& out, Stream stream) {
  elementwise("add", Arithmetic::kAdd, {"a", &a}, {"b", &b}, out, stream);
}

void mul(const ConstTensor& a, const ConstTensor& b, const Tensor& out, Stream stream) {
  elementwise("mul", Arithmetic::kMultiply, {"a", &a}, {"b", &b}, out, stream);
}

void div(const ConstTensor& a, const ConstTensor& b, const Tensor& out, Stream stream) {
  elementwise("div", Arithmetic::kDivide, {"a", &a}, {"b", &b}, out, stream);
}

void scale(const ConstTensor& x, float factor, const Tensor& out, Stream stream) {
  elementwise("scale", Arithmetic::kScale, {"x", &x}, {}, out, stream, factor);
}

void silu(const ConstTensor& x, const Tensor& out, Stream stream) {
  elementwise("silu", Arithmetic::kSilu, {"x", &x}, {}, out, stream);
}

void gelu(const ConstTensor& x, const Tensor& out, Stream stream) {
  elementwise("gelu", Arithmetic::kGelu, {"x", &x}, {}, out, stream);
}

void gated_silu(const ConstTensor& gate, const ConstTensor& up, const Tensor& out, Stream stream) {
  elementwise("gated_silu", Arithmetic::kGatedSilu, {"gate", &gate}, {"up", &up}, out, stream);
}

void gated_gelu(const ConstTensor& gate, const ConstTensor& up, const Tensor& out, Stream stream) {
  elementwise("gated_gelu", Arithmetic::kGatedGelu, {"gate", &gate}, {"up", &up}, out, stream);
}

void copy(const ConstTensor& x, const Tensor& out, Stream stream) {
  Arguments arguments("copy", out.device);
  const Mapping views(arguments, "x", x, out, 0, Holds::kEither);
  require_convertible(arguments, "x", x.type, out.type);
  if (!is_empty(out)) backend(out).copy(views.x, views.out, stream);
}

void repeat(const ConstTensor& x, const Tensor& out, Stream stream) {
  Arguments arguments("repeat", out.device);
  const Tensor result = arguments.output("out", out, Holds::kEither);
  ConstTensor tile = arguments.input("x", x, Holds::kEither, &result);
  require_convertible(arguments, "x", x.type, out.type);
  for (int i = 0; i < kMaxRank; ++i) {
    if (x.shape.rank > out.shape.rank || !is_multiple(result.shape[i], tile.shape[i])) {
      arguments.refuse("out has the shape {}, which isn't a multiple of x's, {}", to_string(out.shape),
                       to_string(x.shape));
    }
    if (tile.shape[i] == 1 && result.shape[i] != 1) {  // a broadcast, which needs no division
      tile.shape.sizes[i] = result.shape[i];
      tile.strides[i] = 0;
    }
  }
  if (!is_empty(out)) backend(out).copy(tile, result, stream);
}

void concat(std::span<const ConstTensor> parts, int dimension, const Tensor& out, Stream stream) {
  Arguments arguments("concat", out.device);
  const Tensor result = arguments.output("out", out, Holds::kEither);
  const int rank = out.shape.rank;
  arguments.require_rank("out", out.shape, 1);
  arguments.require_within("dimension", dimension, -rank, rank - 1);
  if (dimension < 0) dimension += rank;
  // All parts are checked before the first is written.
  for_each_part(arguments, parts, rank, dimension, result, [](const ConstTensor&, const Tensor&) {});
  for_each_part(arguments, parts, rank, dimension, result, [&](const ConstTensor& part, const Tensor& place) {
    if (!is_empty(place)) backend(place).copy(part, place, stream);
  });
}

void top_k(const ConstTensor& x, const Tensor& values, const Tensor& indexes, Stream stream) {
  Arguments arguments("top_k", indexes.device);
  const Tensor highest = arguments.output("values", values);
  const Tensor places = arguments.output("indexes", indexes, Holds::kIndexes);
  const ConstTensor rows = arguments.input("x", x);
  arguments.require_rank("x", x.shape, 1);
  arguments.require_shape("values", values.shape, with_last(without_last(x.shape), highest.shape[3]));
  arguments.require_shape("indexes", indexes.shape, values.shape);
  select_highest(arguments, {rows, highest, places}, stream);
}

void argmax(const ConstTensor& x, const Tensor& indexes, Stream stream) {
  Arguments arguments("argmax", indexes.device);
  Tensor places = arguments.output("indexes", indexes, Holds::kIndexes);
  const ConstTensor rows = arguments.input("x", x);
  arguments.require_rank("x", x.shape, 1);
  arguments.require_shape("indexes", indexes.shape, without_last(x.shape));
  places.shape = with_last(without_last(rows.shape), 1);
  places.strides = {places.strides[1], places.strides[2], places.strides[3], 1};
  select_highest(arguments, {rows, {nullptr, x.type, places.shape, places.device, {}}, places}, stream);
}

}  // namespace quern
