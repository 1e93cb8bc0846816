#include "backends/cuda/attention/call_units.cuh"
#include "backends/cuda/overlap.cuh"

namespace quern::cuda {
namespace {

constexpr int kMergeWarps = 4;
// Sequences go in runs, so that scratch memory and grids stay within these.
constexpr int64_t kMostPartialBytes = 256 << 20;
constexpr int64_t kMostRows = 1 << 30;

// A warp takes kPartialElements of a row.
template <int kHeadSize>
__global__ void __launch_bounds__(kMergeWarps* kWarpSize, 1) merge_splits(const __grid_constant__ CallArguments call) {
  const int rows = call.tokens * call.group, row = blockIdx.x * kMergeWarps + warp_index(), matrix = row / rows;
  if (matrix >= call.sequences * call.paged.kv_heads) return;
  const CallUnit unit(call, matrix / call.paged.kv_heads, matrix % call.paged.kv_heads, row % rows / call.unit_rows);
  const int count = unit.splitting().count, index = row % rows % call.unit_rows;
  const int element = blockIdx.y * kPartialElements + 4 * lane_index();
  await_previous_kernel();
  if (count > 1)
    unit.store(index, element, unit.partials<kHeadSize>(index).template merge<Settled, 32>(count, element));
}

ScoreRules rules_of(const AttentionOptions& options, int heads) {
  const float scale = options.scale.value_or(1);
  return {.log2_scale = scale * kLog2OfE,
          .sees_ahead = !options.causal,
          .window = static_cast<int>(options.window),
          .is_biased = options.soft_cap > 0 || options.alibi_max_bias > 0 || options.mask || scale < FLT_MIN,
          .soft_cap = options.soft_cap,
          .alibi_max_bias = options.alibi_max_bias,
          .mask = view_of(options.mask),
          .sinks = view_of(options.sinks),
          .heads = heads};
}

void skip_sequences(CallArguments& call, int64_t count) {
  const auto skip = [&](TensorView& view, int dimension) {
    if (view.data != nullptr)
      view.data = static_cast<std::byte*>(view.data) + count * view.strides[dimension] * size_of(view.type);
  };
  skip(call.queries, 0), skip(call.out, 0), skip(call.rules.mask, 0);
  skip(call.paged.table, 2), skip(call.paged.starts, 3), skip(call.lengths, 3);
}

}  // namespace

void attend_in_units(const Launch& launch, const AttentionCall& call, UnitShape shape,
                     void (*attend)(const Launch& launch, const KvCache& cache, const CallArguments& arguments)) {
  const AttentionOptions& options = call.options;
  const int tokens = static_cast<int>(call.out.shape[1]), heads = static_cast<int>(call.out.shape[2]);
  const int kv_heads = call.cache.kv_heads, units = divide_up(tokens * (heads / kv_heads), shape.rows);
  CallArguments arguments{
      .queries = HeadsView(call.queries),
      .out = HeadsView(call.out),
      .paged = {call.cache, call.sequences},
      .lengths = view_of(options.lengths),
      .rules = rules_of(options, heads),
      .tokens = tokens,
      .group = heads / kv_heads,
      .mask_positions = static_cast<int>(std::min<int64_t>(options.mask ? options.mask->shape[3] : INT_MAX, INT_MAX)),
      .unit_rows = shape.rows,
      .units = units,
      .most_splits = std::max(1, launch.multiprocessors() * shape.resident_blocks / (units * kv_heads)),
      .least_positions = shape.least_positions};
  int64_t longest = std::min(arguments.paged.capacity, arguments.mask_positions);
  if (options.causal && options.window > 0) longest = std::min(longest, options.window + tokens + kPageTokens);
  arguments.splits = std::clamp<int>(divide_up(longest, shape.least_positions), 1, arguments.most_splits);

  const int size = padded_head_size(call.cache.head_size);
  const int64_t rows = int64_t{tokens} * heads;
  const int64_t bytes = arguments.splits > 1 ? rows * arguments.splits * partial_floats(size) * sizeof(float) : 0;
  const int64_t run =
      std::clamp<int64_t>(bytes > 0 ? kMostPartialBytes / bytes : kMostRows / rows, 1, call.out.shape[0]);
  const Scratch partials(launch, run * bytes);
  arguments.partials = partials.data<float>();
  for (int64_t left = call.out.shape[0]; left > 0; left -= run, skip_sequences(arguments, run)) {
    arguments.sequences = static_cast<int>(std::min(left, run));
    attend(launch, call.cache, arguments);
    if (arguments.splits == 1) continue;
    const dim3 blocks(divide_up(arguments.sequences * rows, kMergeWarps), divide_up(size, kPartialElements));
    visit_layout(call.cache, [&]<class Layout>(Layout) {
      launch_overlapped<merge_splits<Layout::kHeadSize>>(launch, blocks, kMergeWarps * kWarpSize, 0, arguments);
    });
  }
}

}  // namespace quern::cuda
