#include "backends/metal/rows.h"

#include <algorithm>
#include <numbers>

#include "backends/rank.h"
#include "backends/rope.h"
#include "backends/row_walks.h"

namespace quern::metal {
namespace {

static_assert(msl::kMaxAxes == kMaxTiledAxes);

// Up to this k, a pass for each is quicker than a sort.
constexpr int64_t kFewPicks = 16;

int64_t rows_of(const Shape& shape) { return shape[0] * shape[1] * shape[2]; }

// A group for each row. Its size depends on the row's length alone, and so the order of its sums does.
Grid row_grid(const Shape& shape) {
  constexpr int kThreadColumns = 16;
  return {rows_of(shape), thread_grid(divide_up(shape[3], kThreadColumns)).threads, msl::kReductionBytes};
}

template <class Arguments>
Arguments with_shape(const Shape& shape, Arguments arguments) {
  std::ranges::copy(shape.sizes, arguments.shape);
  return arguments;
}

template <int kAxes>
msl::Walk walk_over(Axes<3, kAxes> axes, const msl::View& out, const msl::View& a, const msl::View& b) {
  msl::Walk walk{.out = out, .a = a, .b = b, .columns = axes[0].size, .steps = 1, .axes = axes.count()};
  walk.out.strides[3] = axes[0].strides[0], walk.a.strides[3] = axes[0].strides[1];
  walk.b.strides[3] = axes[0].strides[2];
  axes[0].take_steps_of(4);
  for (int i = 0; i < axes.count(); ++i) {
    walk.steps *= walk.sizes[i] = axes[i].size;
    const Offsets<3>& strides = axes[i].strides;
    walk.out_strides[i] = strides[0], walk.a_strides[i] = strides[1], walk.b_strides[i] = strides[2];
  }
  return walk;
}

Grid grid_of(const msl::Walk& walk) { return thread_grid(divide_up(walk.steps, msl::kThreadFours)); }

}  // namespace

void dequantize(Encoder& encoder, const Blocks& blocks, const std::optional<ConstTensor>& ids, const Tensor& out) {
  const msl::DequantizeArguments arguments{.blocks = encoder.view(blocks),
                                           .ids = encoder.view(ids),
                                           .out = encoder.view(out),
                                           .table_rows = blocks.shape[2]};
  encoder.dispatch({"dequantize", format_info(blocks.format).name}, with_shape(out.shape, arguments),
                   thread_grid(rows_of(out.shape) * divide_up(out.shape[3], msl::kSliceColumns)));
}

void copy(Encoder& encoder, const ConstTensor& x, const Tensor& out) {
  if (out.shape.elements() == 0) return;
  const int parts = out.type == DataType::kI64 ? 2 : 1;
  msl::Walk walk = walk_over(tiled_axes<3>(x, out, parts), encoder.view(out), encoder.view(x), {});
  if (parts == 2) walk.out.type = walk.a.type = DataType::kI32;
  encoder.dispatch({"copy"}, walk, grid_of(walk));
}

void encode(Encoder& encoder, const ElementwiseCall& call) {
  const auto axes = Axes<3>::of(call.out.shape, kMaxRank, {call.out.strides, call.a.strides, call.b.strides});
  const msl::Walk walk = walk_over(axes, encoder.view(call.out), encoder.view(call.a), encoder.view(call.b));
  encoder.dispatch({"elementwise"}, msl::ElementwiseArguments{walk, call.arithmetic, call.factor}, grid_of(walk));
}

void encode(Encoder& encoder, const ScoresCall& call) {
  const msl::ScoresArguments arguments{.scores = encoder.view(call.scores),
                                       .out = encoder.view(call.out),
                                       .mask = encoder.view(call.options.mask),
                                       .past = call.options.past,
                                       .scale = call.options.scale,
                                       .alibi_max_bias = call.options.alibi_max_bias,
                                       .is_causal = call.is_causal,
                                       .takes_softmax = call.takes_softmax};
  encoder.dispatch({"scores"}, with_shape(call.out.shape, arguments), row_grid(call.out.shape));
}

void encode(Encoder& encoder, const NormCall& call) {
  const msl::NormArguments arguments{.x = encoder.view(call.x),
                                     .out = encoder.view(call.out),
                                     .gain = encoder.view(call.options.gain),
                                     .bias = encoder.view(call.options.bias),
                                     .epsilon = call.options.epsilon,
                                     .is_centred = call.kind == NormKind::kLayer};
  encoder.dispatch({"norm"}, with_shape(call.out.shape, arguments), row_grid(call.out.shape));
}

void encode(Encoder& encoder, const TopKCall& call) {
  const Shape& shape = call.x.shape;
  auto arguments = with_shape(shape, msl::TopKArguments{.x = encoder.view(call.x),
                                                        .values = encoder.view(call.values),
                                                        .indexes = encoder.view(call.indexes),
                                                        .k = call.indexes.shape[3]});
  if (arguments.k <= kFewPicks) return encoder.dispatch({"pick_highest"}, arguments, row_grid(shape));
  const int64_t count = shape.elements();
  const RankKey* keys = encoder.temporary<RankKey>(2 * count);
  arguments.from = encoder.address(keys, count * sizeof(RankKey));
  arguments.to = encoder.address(keys + count, count * sizeof(RankKey));
  for (arguments.run = 1; arguments.run < shape[3]; arguments.run *= 2) {
    const int64_t kept = divide_up(shape[3], arguments.run) * std::min(arguments.run, arguments.k);
    encoder.dispatch({"merge_runs"}, arguments, thread_grid(rows_of(shape) * kept));
    std::swap(arguments.from, arguments.to);
  }
}

void encode(Encoder& encoder, const RopeCall& call) {
  const RopeFrequencies frequency(call.options);
  Rope rope{call.options.layout, std::vector<double>(call.options.rotated.value_or(0) / 2)};
  for (int64_t pair = 0; pair < std::ssize(rope.frequencies); ++pair) rope.frequencies[pair] = frequency(pair);
  Rotation(encoder.gpu(), rope).encode(encoder, call);
}

Rotation::Rotation(Gpu& gpu, const Rope& rope)
    : pairs_(std::ssize(rope.frequencies)), layout_(rope.layout), turns_(gpu.allocate(2 * pairs_ * sizeof(float))) {
  auto* parts = reinterpret_cast<float*>(turns_.get());
  for (int64_t pair = 0; pair < pairs_; ++pair) {
    const double turns = rope.frequencies[pair] / (2 * std::numbers::pi);
    parts[pair] = static_cast<float>(turns);
    parts[pairs_ + pair] = static_cast<float>(turns - parts[pair]);
  }
}

void Rotation::encode(Encoder& encoder, const RopeCall& call) const {
  const Shape& shape = call.out.shape;
  const int64_t copied = call.x.data == call.out.data ? 0 : shape[3] - 2 * pairs_;
  const msl::RopeArguments arguments{.x = encoder.view(call.x),
                                     .out = encoder.view(call.out),
                                     .positions = encoder.view(call.positions),
                                     .factors = encoder.view(call.options.frequency_factors),
                                     .turns = encoder.view(dense(turns_.get(), DataType::kF32, {1, 1, 2, pairs_})),
                                     .pairs = pairs_,
                                     .pieces = divide_up(pairs_, 4) + divide_up(copied, 4),
                                     .magnitude = rotation_magnitude(call.options),
                                     .is_adjacent = layout_ == RopeLayout::kAdjacent};
  encoder.dispatch({"rope"}, with_shape(shape, arguments),
                   thread_grid(shape[0] * shape[1] * divide_up(shape[2], msl::kRopeHeads) * arguments.pieces));
}

}  // namespace quern::metal
