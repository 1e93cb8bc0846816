// Norms, softmax, and what is done to scores before it.
#include <cfloat>

#include "backends/alibi.h"
#include "backends/cuda/layers.cuh"
#include "backends/cuda/rows/row_operations.h"
#include "backends/cuda/rows/whole_row.cuh"
#include "backends/row_walks.h"

namespace quern::cuda {
namespace {

constexpr int kResidentThreads = 1024;  // of a multiprocessor, with 64 registers each
constexpr int kUsualThreads = 256;
constexpr int kUsualBlocks = kResidentThreads / kUsualThreads;
// What a block takes of shared memory besides its rows: the system's and the team's.
constexpr int kOtherSharedBytes = 1280;
// What a kernel can have without asking.
constexpr int kFreelySharedBytes = (48 << 10) - kOtherSharedBytes;

struct NormTask {
  RowPlan plan;
  Walk<2> rows;
  RowOperand out, x, gain, bias;
  DeviceNorm norm;
  float columns;
};

template <bool kIsKept>
__global__ void __launch_bounds__(kMaxTeamThreads, kResidentThreads / kMaxTeamThreads)
    normalize_rows(const __grid_constant__ NormTask task) {
  const Part part = task.plan.parts.part();
  const Offsets<2> at = task.rows[part.row];
  const auto keep = [](int64_t /*first*/, Share& /*share*/, auto /*load_mask*/) {};
  const RowInput x{task.x, at[1]};
  WholeRow<kIsKept, decltype(keep)> row(task.plan, part, x, x, keep);
  const RowStatistics statistics = row_statistics(
      task.norm, task.columns, [&](auto term, float neutral) QUERN_INLINE { return row.sum(term, neutral); });
  row.for_each([&](int64_t first, int count, Share& share) QUERN_INLINE {
    Share other;
    if (task.gain.exists()) {
      task.gain.load(0, first, count, other);
    } else {
      over_share([&](int i) { other[i] = 1; });
    }
    // The bias comes afterwards, since the registers wouldn't hold three shares.
#pragma unroll
    for (int run = 0; run < kShareRuns; ++run) {
      set_run(share, run, normalized(run_of(share, run), statistics, run_of(other, run), {}));
    }
    if (task.bias.exists()) {
      task.bias.load(0, first, count, other);
      over_share([&](int i) { share[i] += other[i]; });
    }
    task.out.store(at[0], first, count, share);
  });
}

struct ScoresTask {
  RowPlan plan;
  Walk<ScoreRows::kOperands> rows;
  RowOperand out, scores, mask;
  float scale, max_bias;
  int64_t heads, past;
  bool is_causal;

  // Gives what changes a share of this row.
  __device__ __forceinline__ auto adjuster(const Offsets<ScoreRows::kOperands>& at) const {
    const float slope = alibi_slope(max_bias, at[ScoreRows::kHead], heads);
    return [this, &at, slope](int64_t first, Share& share, auto load_mask) QUERN_INLINE {
      if (!plan.is_adjusted) return;
      if (mask.exists()) {
        Share terms;
        load_mask(terms);
        over_share([&](int i) { share[i] = fmaf(share[i], scale, terms[i]); });
      } else {
        over_share([&](int i) { share[i] *= scale; });
      }
      if (max_bias == 0 && !is_causal) return;
      // These are rounded only if all of the share is far from the query.
      const auto to_query = static_cast<float>(past + at[ScoreRows::kQuery] - first);
      const auto step = static_cast<float>(plan.parts.distance(1));
      const auto run_step = static_cast<float>(plan.parts.distance(kRunLength));
      const auto distance = [&](int i) {
        const int run = i / kRunLength;
        return to_query - run * run_step - i % kRunLength * step;
      };
      over_share([&](int i) { share[i] -= slope * fabsf(distance(i)); });
      if (is_causal) over_share([&](int i) { share[i] = distance(i) < 0 ? -INFINITY : share[i]; });
    };
  }
};

__global__ void __launch_bounds__(kUsualThreads) adjust_scores(const __grid_constant__ ScoresTask task) {
  const Part part = task.plan.parts.part();
  const auto at = task.rows[part.row];
  const int count = task.plan.parts.count(part);
  Share share;
  task.scores.load(at[ScoreRows::kScores], part.first, count, share);
  task.adjuster(at)(part.first, share,
                    [&](Share& terms) QUERN_INLINE { task.mask.load(at[ScoreRows::kMask], part.first, count, terms); });
  task.out.store(at[ScoreRows::kOut], part.first, count, share);
}

template <bool kIsKept>
__global__ void __launch_bounds__(kMaxTeamThreads, kResidentThreads / kMaxTeamThreads)
    take_softmax(const __grid_constant__ ScoresTask task) {
  const Part part = task.plan.parts.part();
  const auto at = task.rows[part.row];
  const auto adjust = task.adjuster(at);
  WholeRow<kIsKept, decltype(adjust)> row(task.plan, part, {task.scores, at[ScoreRows::kScores]},
                                          {task.mask, at[ScoreRows::kMask]}, adjust);
  // Starting from a finite number gives a row of -infinity weights of 0.
  const float highest = row.fold([](float4 v) { return fmaxf(fmaxf(v.x, v.y), fmaxf(v.z, v.w)); }, -INFINITY, -FLT_MAX,
                                 [](float a, float b) { return fmaxf(a, b); });
  const float steepness = static_cast<float>(M_LOG2E) * (task.plan.is_adjusted ? 1 : task.scale);
  const auto weight = [&](float score) { return fast_exp2((score - highest) * steepness); };
  const float total = row.map_and_sum(weight, -INFINITY);
  const float factor = total == 0 ? 0 : __fdividef(1, total);
  row.for_each([&](int64_t first, int count, Share& share) QUERN_INLINE {
    if (!row.keeps_floats()) over_share([&](int i) { share[i] = weight(share[i]); });
    over_share([&](int i) { share[i] *= factor; });
    task.out.store(at[ScoreRows::kOut], first, count, share);
  });
}

// Adjusted 16-bit scores would pass through shared memory as floats, which is slower than they arrive. So a row that
// fits stays in registers, two shares to a thread. The scores and the mask are packed.
constexpr int kHeldShares = 2;

__global__ void __launch_bounds__(kUsualThreads, kUsualBlocks)
    take_held_softmax(const __grid_constant__ ScoresTask task) {
  const Part part = task.plan.parts.part();
  const auto at = task.rows[part.row];
  const auto start = [&](int which) { return which * kShareLength * static_cast<int>(blockDim.x); };
  int counts[kHeldShares];
  NarrowShare scores[kHeldShares] = {}, masks[kHeldShares] = {};
  unrolled<kHeldShares>([&](auto which) QUERN_INLINE {
    counts[which] = task.plan.parts.count(static_cast<int>(part.end) - start(which));
    const auto fetch = [&](const RowOperand& tensor, int64_t row, NarrowShare& runs) QUERN_INLINE {
      for_each_run<uint16_t, uint2>(tensor.operand, row + part.first + start(which), counts[which],
                                    [&](int run, const uint2* from) { runs[run] = *from; });
    };
    fetch(task.scores, at[ScoreRows::kScores], scores[which]);
    if (task.mask.exists()) fetch(task.mask, at[ScoreRows::kMask], masks[which]);
  });
  const auto adjust = task.adjuster(at);
  Share shares[kHeldShares];
  float highest = -FLT_MAX, total = 0;
  unrolled<kHeldShares>([&](auto which) QUERN_INLINE {
    Share& share = shares[which];
    widen_share(scores[which], task.scores.operand.type, share);
    adjust(part.first + start(which), share,
           [&](Share& terms) QUERN_INLINE { widen_share(masks[which], task.mask.operand.type, terms); });
    if (counts[which] < kShareLength) over_share([&](int i) { share[i] = i < counts[which] ? share[i] : -INFINITY; });
    over_share([&](int i) { highest = fmaxf(highest, share[i]); });
  });
  Team<float> team;
  highest = team.fold(highest, -FLT_MAX, [](float a, float b) { return fmaxf(a, b); });
  unrolled<kHeldShares>([&](auto which) QUERN_INLINE {
    over_share([&](int i) {
      total += shares[which][i] = fast_exp2((shares[which][i] - highest) * static_cast<float>(M_LOG2E));
    });
  });
  total = team.fold(total, 0, std::plus<float>());
  const float factor = total == 0 ? 0 : __fdividef(1, total);
  unrolled<kHeldShares>([&](auto which) QUERN_INLINE {
    over_share([&](int i) { shares[which][i] *= factor; });
    task.out.store(at[ScoreRows::kOut], part.first + start(which), counts[which], shares[which]);
  });
}

// A thread's work on finding its row and on the team's sums is worth about one share. So it takes two, or three if that
// leaves fewer threads idle. More would be slow for a single row.
int short_team_threads(int64_t columns) {
  constexpr int kSectorThreads = 4;
  const int for_two = team_threads(divide_up(columns, 2)), for_three = team_threads(divide_up(columns, 3));
  return std::max(3 * for_three < 2 * for_two ? for_three : for_two, std::min(team_threads(columns), kSectorThreads));
}

// The order of a row's sums follows from its length and alignment, and not from the other rows.
RowPlan plan_rows(const Launch& launch, const ConstTensor& x, const Tensor& out, bool is_adjusted,
                  bool is_centred = false) {
  const int64_t columns = out.shape[3], rows = out.shape.elements() / columns;
  const bool has_runs = are_packed(x, out);
  const DataType kept_type = is_adjusted ? DataType::kF32 : x.type;
  const auto room_of = [&](int64_t blocks) { return launch.shared_bytes() / blocks - kOtherSharedBytes; };
  const auto plan = [&](int64_t part_columns, int threads) {
    const RowParts parts(rows, columns, threads, has_runs, part_columns);
    const unsigned teams = parts.block().y;
    const int64_t slots = teams == 1 && has_runs ? part_columns : round_up(part_columns, kRunLength * threads) * teams;
    const int64_t bytes = slots * size_of(kept_type);
    return RowPlan{parts, kept_type, is_adjusted, false, bytes <= room_of(1) ? static_cast<int>(bytes) : 0};
  };
  if (columns <= 2 * kShareLength * kUsualThreads) {
    // Taking off the mean of narrow numbers leaves no time for a large team's sums.
    const bool takes_four = is_centred && size_of(kept_type) == 2 && columns >= kShareLength * kUsualThreads;
    return plan(columns, takes_four ? team_threads(divide_up(columns, 4)) : short_team_threads(columns));
  }

  int blocks = 1;
  const int most_blocks = launch.is_hopper() ? kMaxTeamsBlocks : 1;
  while (blocks < most_blocks && columns * size_of(kept_type) > blocks * room_of(kUsualBlocks)) blocks *= 2;
  const int64_t part_columns = round_up(divide_up(columns, blocks), kRunLength);
  int resident = kUsualBlocks;
  while (resident > 2 && part_columns * size_of(kept_type) > room_of(resident)) --resident;
  const int64_t shares = divide_up(part_columns, kResidentThreads / resident / kWarpSize * kWarpSize * kShareLength);
  return plan(part_columns, team_threads((part_columns + shares - 1) / shares));
}

template <class Task>
void launch_rows(const Launch& launch, void (*keeping)(Task), void (*rereading)(Task), const Task& task) {
  const RowParts& parts = task.plan.parts;
  cudaLaunchAttribute cluster{.id = cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(parts.parts()), 1, 1};
  const cudaLaunchConfig_t config{parts.grid(parts.block()), parts.block(), static_cast<size_t>(task.plan.kept_bytes),
                                  launch.stream(),           &cluster,      parts.parts() > 1 ? 1U : 0U};
  if (task.plan.kept_bytes > kFreelySharedBytes) {
    check(cudaFuncSetAttribute(keeping, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               launch.shared_bytes() - kOtherSharedBytes),
          "reserving shared memory");
  }
  check(cudaLaunchKernelEx(&config, task.plan.kept_bytes > 0 ? keeping : rereading, task),
        "launching an operation on rows");
}

}  // namespace

void CudaRows::norm(const NormCall& call, Stream stream) const {
  const Launch launch(call.out.device, stream);
  const RowPlan plan = plan_rows(launch, call.x, call.out, false, call.kind == NormKind::kLayer);
  const NormTask task{.plan = plan,
                      .rows = Walk(Axes<2>::of(call.out.shape, 3, {call.out.strides, call.x.strides})),
                      .out = {plan.parts, call.out},
                      .x = {plan.parts, call.x},
                      .gain = {plan.parts, call.options.gain},
                      .bias = {plan.parts, call.options.bias},
                      .norm = {.kind = call.kind, .epsilon = call.options.epsilon},
                      .columns = static_cast<float>(call.out.shape[3])};
  launch_rows(launch, normalize_rows<true>, normalize_rows<false>, task);
}

void CudaRows::scores(const ScoresCall& call, Stream stream) const {
  const Launch launch(call.out.device, stream);
  const SoftmaxOptions& options = call.options;
  const int64_t columns = call.out.shape[3];
  // On its own, an ordinary scale can wait until the highest score has been taken off.
  const bool is_ordinary = options.scale > 0x1p-60F && options.scale < 0x1p60F;
  const bool is_adjusted = options.mask || options.alibi_max_bias != 0 || call.is_causal || !is_ordinary;
  RowPlan plan = call.takes_softmax
                     ? plan_rows(launch, call.scores, call.out, is_adjusted)
                     : RowPlan{.parts = {call.out.shape.elements() / columns, columns,
                                         team_threads(columns, kUsualThreads), are_packed(call.scores, call.out)},
                               .is_adjusted = true};
  const auto is_narrow = [](const ConstTensor& tensor) { return size_of(tensor.type) == 2 && are_packed(tensor); };
  const bool is_held = call.takes_softmax && is_adjusted && plan.parts.has_runs() && is_narrow(call.scores) &&
                       (!options.mask || is_narrow(*options.mask)) &&
                       columns <= kHeldShares * kShareLength * kUsualThreads;
  if (is_held)
    plan.parts = {call.out.shape.elements() / columns, columns, team_threads(divide_up(columns, kHeldShares)), true,
                  columns};
  plan.fetches_mask = options.mask && plan.parts.has_runs() && is_narrow(*options.mask) && is_narrow(call.scores);
  const ScoresTask task{.plan = plan,
                        .rows = score_rows(call),
                        .out = {plan.parts, call.out},
                        .scores = {plan.parts, call.scores},
                        .mask = {plan.parts, options.mask},
                        .scale = options.scale,
                        .max_bias = options.alibi_max_bias,
                        .heads = call.out.shape[1],
                        .past = options.past,
                        .is_causal = call.is_causal};
  if (call.takes_softmax && !is_held) return launch_rows(launch, take_softmax<true>, take_softmax<false>, task);
  const dim3 block = plan.parts.block(is_held ? kUsualThreads / 2 : kUsualThreads);
  (is_held ? take_held_softmax : adjust_scores)<<<plan.parts.grid(block), block, 0, launch.stream()>>>(task);
  check(cudaGetLastError(), "launching an operation on scores");
}

}  // namespace quern::cuda
