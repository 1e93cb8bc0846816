// Norms and softmax, which see all of a row before they write any of it, and yet read it only once. A short row stays
// in its team's registers, and a long one in the shared memory of a cluster. Only a longer one is read again.
#include <cfloat>

#include "backends/alibi.h"
#include "backends/cuda/layers.cuh"
#include "backends/cuda/rows/row_operations.h"
#include "backends/cuda/rows/row_parts.cuh"
#include "backends/row_walks.h"

namespace quern::cuda {
namespace {

constexpr int kResidentThreads = 1024;  // of a multiprocessor, with 64 registers each
// A long row's parts are no longer than this if there are blocks enough, so that four share a multiprocessor.
constexpr int kUsualPartColumns = 12288;
// What a block takes of shared memory besides its part: the system's and the team's.
constexpr int kOtherSharedBytes = 1280;

struct RowPlan {
  RowParts parts;
  int kept_bytes = 0;  // of shared memory
};

// A thread's shares of a row, which load(first column, count, share) gives.
template <bool kIsLong, class Load>
class Row {
 public:
  __device__ Row(const RowPlan& plan, const Part& part, Load load)
      : plan_(plan), part_(part), load_(load), team_(kIsLong ? static_cast<int>(plan.parts.parts()) : 1) {
    if constexpr (!kIsLong) {
      count_ = plan.parts.count(part, part.first);
      load(part.first, count_, held_);
    }
  }

  // Calls visit(first column, count, share) with copies.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) {
    Share share;
    if constexpr (!kIsLong) {
      over_share([&](int i) { share[i] = held_[i]; });
      visit(part_.first, count_, share);
    } else {
      extern __shared__ float4 kept_runs[];
      float4* kept = kept_runs + threadIdx.x;
#pragma unroll 1
      for (int64_t first = part_.first; first < part_.end; first += kShareLength * blockDim.x) {
        const int count = plan_.parts.count(part_, first);
        if (!is_kept_) load_(first, count, share);
#pragma unroll
        for (int run = 0; run < kShareRuns; ++run, kept += blockDim.x) {
          if (is_kept_) {
            set_run(share, run, run * kRunLength < count ? *kept : float4{});
          } else if (plan_.kept_bytes > 0 && run * kRunLength < count) {
            *kept = run_of(share, run);
          }
        }
        visit(first, count, share);
      }
      is_kept_ = plan_.kept_bytes > 0;
    }
  }

  // Folds term(run) over all of the row, where `padding` fills up the last run.
  template <class Term, class Fold>
  __device__ __forceinline__ float fold(Term term, float padding, float neutral, Fold fold) {
    float total = neutral;
    for_each([&](int64_t /*first*/, int count, Share& share) QUERN_INLINE {
      if (count < kShareLength) over_share([&](int i) { share[i] = i < count ? share[i] : padding; });
      total = fold(total, fold(fold(term(run_of(share, 0)), term(run_of(share, 1))),
                               fold(term(run_of(share, 2)), term(run_of(share, 3)))));
    });
    return team_.fold(total, neutral, fold);
  }

  template <class Term>
  __device__ __forceinline__ float sum(Term term, float padding) {
    return fold(term, padding, 0, [](float a, float b) { return a + b; });
  }

 private:
  const RowPlan& plan_;
  const Part& part_;
  Load load_;
  Team<float> team_;
  Share held_;
  int count_ = 0;
  bool is_kept_ = false;
};

// A tensor whose shares start at any column.
struct RowOperand {
  Operand operand;
  int64_t stride = 0;

  RowOperand(const RowParts& parts, const std::optional<ConstTensor>& tensor) {
    if (!tensor) return;
    operand = parts.operand(*tensor);
    stride = tensor->strides[3];
  }

  [[nodiscard]] __device__ bool exists() const { return operand.data != nullptr; }
  __device__ __forceinline__ void load(int64_t row, int64_t first, int count, Share& share) const {
    load_share(operand, row + first * stride, count, share);
  }
  __device__ __forceinline__ void store(int64_t row, int64_t first, int count, const Share& share) const {
    store_share(operand, row + first * stride, count, share);
  }
};

struct NormTask {
  RowPlan plan;
  Walk<2> rows;
  RowOperand out, x, gain, bias;
  DeviceNorm norm;
};

template <bool kIsLong>
__global__ void __launch_bounds__(kMaxTeamThreads, kResidentThreads / kMaxTeamThreads)
    normalize_rows(const __grid_constant__ NormTask task) {
  const Part part = task.plan.parts.part();
  const Offsets<2> at = task.rows[part.row];
  const auto load = [&](int64_t first, int count, Share& share)
                        QUERN_INLINE { task.x.load(at[1], first, count, share); };
  Row<kIsLong, decltype(load)> row(task.plan, part, load);
  const RowStatistics statistics =
      row_statistics(task.norm, task.plan.parts.columns(),
                     [&](auto term, float neutral) QUERN_INLINE { return row.sum(term, neutral); });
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
  bool is_causal, takes_softmax;
};

template <bool kIsLong>
__global__ void __launch_bounds__(kMaxTeamThreads, kResidentThreads / kMaxTeamThreads)
    adjust_scores(const __grid_constant__ ScoresTask task) {
  const RowParts& parts = task.plan.parts;
  const Part part = parts.part();
  const auto at = task.rows[part.row];
  const float slope = alibi_slope(task.max_bias, at[ScoreRows::kHead], task.heads);
  const auto load = [&](int64_t first, int count, Share& share) QUERN_INLINE {
    task.scores.load(at[ScoreRows::kScores], first, count, share);
    over_share([&](int i) { share[i] *= task.scale; });
    if (task.mask.exists()) {
      Share mask;
      task.mask.load(at[ScoreRows::kMask], first, count, mask);
      over_share([&](int i) { share[i] += mask[i]; });
    }
    if (task.max_bias == 0 && !task.is_causal) return;
    // This is rounded only if all of the share is far from the query.
    const auto to_query = static_cast<float>(task.past + at[ScoreRows::kQuery] - first);
    over_share([&](int i) {
      const float distance = to_query - static_cast<float>(parts.distance(i));
      share[i] = task.is_causal && distance < 0 ? -INFINITY : share[i] - slope * fabsf(distance);
    });
  };
  Row<kIsLong, decltype(load)> row(task.plan, part, load);

  float highest = 0, factor = 1;
  const auto weight = [&](float score) { return fast_exp2((score - highest) * static_cast<float>(M_LOG2E)); };
  if (task.takes_softmax) {
    // Starting from a finite number gives a row of -infinity weights of 0.
    highest = row.fold([](float4 v) { return fmaxf(fmaxf(v.x, v.y), fmaxf(v.z, v.w)); }, -INFINITY, -FLT_MAX,
                       [](float a, float b) { return fmaxf(a, b); });
    const float total =
        row.sum([&](float4 v) { return (weight(v.x) + weight(v.y)) + (weight(v.z) + weight(v.w)); }, -INFINITY);
    factor = total == 0 ? 0 : __fdividef(1, total);
  }
  row.for_each([&](int64_t first, int count, Share& share) QUERN_INLINE {
    if (task.takes_softmax) over_share([&](int i) { share[i] = weight(share[i]) * factor; });
    task.out.store(at[ScoreRows::kOut], first, count, share);
  });
}

bool is_long(int64_t columns) { return columns > kMaxTeamThreads * kShareLength; }

// The order of a row's sums follows from its length and alignment, and not from the other rows.
RowPlan plan_rows(const Launch& launch, const ConstTensor& x, const Tensor& out, bool is_read_again) {
  const int64_t columns = out.shape[3], rows = out.shape.elements() / columns;
  const bool has_runs = are_packed(x, out);
  if (!is_long(columns)) return {{rows, columns, team_threads(columns), has_runs}};
  if (!is_read_again) return {{rows, columns, kMaxTeamThreads / 2, has_runs}};

  const auto blocks =
      static_cast<int>(std::bit_ceil(std::min<uint64_t>(divide_up(columns, kUsualPartColumns), kMaxTeamsBlocks)));
  const int64_t part_columns = round_up(divide_up(columns, blocks), kRunLength);
  // Without runs, each thread may keep a last one that is nearly empty.
  const int64_t bytes = (part_columns + (has_runs ? 0 : kMaxTeamThreads * kRunLength)) * int64_t{sizeof(float)};
  const int64_t resident = std::min<int64_t>(launch.shared_bytes() / (bytes + kOtherSharedBytes), 4);
  const int most_threads = resident <= 2 ? kMaxTeamThreads : kResidentThreads / resident / kWarpSize * kWarpSize;
  const int64_t shares = divide_up(part_columns, most_threads * kShareLength);
  const int threads = team_threads((part_columns + shares - 1) / shares);
  return {{rows, columns, threads, has_runs, part_columns}, resident > 0 ? static_cast<int>(bytes) : 0};
}

template <class Task>
void launch_rows(const Launch& launch, void (*for_short)(Task), void (*for_long)(Task), const Task& task,
                 bool is_read_again) {
  const RowParts& parts = task.plan.parts;
  const bool is_shared = is_read_again && is_long(parts.columns());
  cudaLaunchAttribute cluster{.id = cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(parts.parts()), 1, 1};
  const dim3 block = is_shared ? parts.block(1) : parts.block();
  const cudaLaunchConfig_t config{parts.grid(block), block,    static_cast<size_t>(task.plan.kept_bytes),
                                  launch.stream(),   &cluster, is_shared ? 1U : 0U};
  if (is_shared) {
    check(cudaFuncSetAttribute(for_long, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               launch.shared_bytes() - kOtherSharedBytes),
          "reserving shared memory");
  }
  check(cudaLaunchKernelEx(&config, is_shared ? for_long : for_short, task), "launching an operation on rows");
}

}  // namespace

void CudaRows::norm(const NormCall& call, Stream stream) const {
  const Launch launch(call.out.device, stream);
  const RowPlan plan = plan_rows(launch, call.x, call.out, true);
  const NormTask task{.plan = plan,
                      .rows = Walk(Axes<2>::of(call.out.shape, 3, {call.out.strides, call.x.strides})),
                      .out = {plan.parts, call.out},
                      .x = {plan.parts, call.x},
                      .gain = {plan.parts, call.options.gain},
                      .bias = {plan.parts, call.options.bias},
                      .norm = {.kind = call.kind, .epsilon = call.options.epsilon}};
  launch_rows(launch, normalize_rows<false>, normalize_rows<true>, task, true);
}

void CudaRows::scores(const ScoresCall& call, Stream stream) const {
  const Launch launch(call.out.device, stream);
  const SoftmaxOptions& options = call.options;
  const RowPlan plan = plan_rows(launch, call.scores, call.out, call.takes_softmax);
  const ScoresTask task{.plan = plan,
                        .rows = score_rows(call),
                        .out = {plan.parts, call.out},
                        .scores = {plan.parts, call.scores},
                        .mask = {plan.parts, options.mask},
                        .scale = options.scale,
                        .max_bias = options.alibi_max_bias,
                        .heads = call.out.shape[1],
                        .past = options.past,
                        .is_causal = call.is_causal,
                        .takes_softmax = call.takes_softmax};
  launch_rows(launch, adjust_scores<false>, adjust_scores<true>, task, call.takes_softmax);
}

}  // namespace quern::cuda
