// Stand-alone attention on split_attention.cuh.
#include "backends/cuda/attention/call_units.cuh"
#include "backends/cuda/attention/operation_kernels.h"
#include "backends/cuda/attention/split_attention.cuh"
#include "backends/cuda/overlap.cuh"

namespace quern::cuda {
namespace {

constexpr int kThreads = kSplitMembers * kWarpSize;

constexpr int resident_blocks(int padded_size) { return padded_size <= 128 ? 2 : 1; }

template <class Layout, bool kMayBeBiased>
struct FewQueriesJob {
  using Scratch = SplitScratch<Layout::kHeadSize>;

  const CallArguments& call;
  const CallUnit& unit;

  SplitRun splits;
  int first_seen, rows;

  static constexpr bool kIsOneSplit = false;
  __device__ ScoreRules rules() const { return call.rules.limited<kMayBeBiased>(); }
  __device__ QueryRow row(int index) const { return unit.row(index); }
  __device__ int64_t page_at(int position) const { return unit.page(position / kPageTokens); }
  __device__ const std::byte* keys(int64_t page) const { return unit.keys<Layout>(page); }
  __device__ bool is_stored(int lane, int fixed) const {
    // A head is longer than half of its padded size, unless that is the least.
    return (Layout::kHeadSize > 64 && fixed < Layout::kRuns / 2) ||
           fixed * kRunElements < call.queries.size - lane * kRunElements;
  }
  __device__ static Reuse reuse() { return Reuse::kNone; }
  __device__ static void await_members() { __syncthreads(); }

  __device__ void stage_queries(Scratch& scratch, int warp) const {
    if (warp < rows && lane_index() < Layout::kRuns) {
      float run[1][kRunElements];
      call.queries.load(
          run, [&](int) { return unit.offset_in(call.queries, row(warp)); },
          [](int) { return lane_index() * kRunElements; });
      reinterpret_cast<uint4*>(scratch.queries[warp])[lane_index()] = round_run(run[0]);
    }
    __syncthreads();
  }

  // Values that no row sees get a weight of zero, which wouldn't cancel a NaN.
  template <class Step>
  __device__ void amend(Step& step, int first_slice, int first, const Scratch& /*scratch*/) const {
    if (first >= first_seen && first + kStepPositions <= splits.end) return;
    step.for_each(first_slice, [&](auto& run, HeadKind kind, RunPlace lane, RunPlace fixed) QUERN_INLINE {
      const int position = first + lane.position() + fixed.position();
      if (kind == HeadKind::kValue && (position < first_seen || position >= splits.end)) run = {};
    });
  }

  __device__ void finish(int split, int index, int element, const Partial (&parts)[kSplitMembers]) const {
    const auto partials = unit.partials<Layout::kHeadSize>(index);
    const Partial total = partials.total_of(parts);
    if (splits.all.count == 1) return unit.store(index, element, total);
    partials.send_part(split, element, total);
  }
};

// The grid is [share of the splits][sequence, KV head, unit].
template <class Layout, bool kMayBeBiased>
__global__ void __launch_bounds__(kThreads, resident_blocks(Layout::kHeadSize))
    attend_splits(const __grid_constant__ CallArguments call) {
  extern __shared__ __align__(128) std::byte memory[];
  const int matrix = blockIdx.x / call.units;
  await_callers_kernels();
  const CallUnit unit(call, matrix / call.paged.kv_heads, matrix % call.paged.kv_heads, blockIdx.x % call.units);
  const Splitting splitting = unit.splitting();
  const int shares = min(gridDim.y, splitting.count);
  if (blockIdx.y >= shares) return;
  const FewQueriesJob<Layout, kMayBeBiased> job{.call = call,
                                                .unit = unit,
                                                .splits = SplitRun::share(splitting, blockIdx.y, shares, unit.begin()),
                                                .first_seen = uniform(unit.row(0).first),
                                                .rows = unit.rows()};
  attend_to_splits<Layout, 1>(job, *reinterpret_cast<SplitScratch<Layout::kHeadSize>*>(memory), warp_index());
}

void launch_units(const Launch& launch, const KvCache& cache, const CallArguments& call) {
  // Lengths aren't known here. More blocks would even out the work, and take longer to find that they have none.
  constexpr int kWaves = 2;
  visit_layout(cache, [&]<class Layout>(Layout) {
    const int units = call.sequences * cache.kv_heads * call.units;
    const int wanted = kWaves * launch.multiprocessors() * resident_blocks(Layout::kHeadSize);
    const dim3 blocks(units, std::clamp((wanted + units / 2) / units, 1, call.splits));
    const int bytes = SplitScratch<Layout::kHeadSize>::bytes(call.tokens * call.group);
    if (call.rules.is_biased)
      return launch_overlapped<attend_splits<Layout, true>>(launch, blocks, kThreads, bytes, call);
    launch_overlapped<attend_splits<Layout, false>>(launch, blocks, kThreads, bytes, call);
  });
}

}  // namespace

void attend_with_few_queries(const Launch& launch, const AttentionCall& call) {
  // In either type, that is about 128 KB with heads of 128.
  const int least = (call.cache.type == CacheType::kF16 ? 2 : 4) * kRoundPositions;
  attend_in_units(launch, call, {kBundleRows, resident_blocks(padded_head_size(call.cache.head_size)), least},
                  launch_units);
}

}  // namespace quern::cuda
