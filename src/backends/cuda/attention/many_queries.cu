// Stand-alone attention on tiled_attention.cuh.
#include "backends/cuda/attention/call_units.cuh"
#include "backends/cuda/attention/operation_kernels.h"
#include "backends/cuda/attention/tiled_attention.cuh"
#include "backends/cuda/overlap.cuh"

namespace quern::cuda {
namespace {

// A shorter split would spend more on its partial results than on the cache.
constexpr int kLeastSplitPositions = 1024;

// Each lane of a quad has a pair from each of four runs, and gets one of the runs whole.
__device__ __forceinline__ void gather_run(float2 (&pairs)[4]) {
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2) {
    const bool is_upper = (place_in_quad() & distance) != 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if ((i & distance) != 0) continue;
      const float2 given = is_upper ? pairs[i] : pairs[i + distance];
      const float2 taken{__shfl_xor_sync(kAllLanes, given.x, distance), __shfl_xor_sync(kAllLanes, given.y, distance)};
      pairs[i] = is_upper ? taken : pairs[i];
      pairs[i + distance] = is_upper ? pairs[i + distance] : taken;
    }
  }
}

template <class Layout>
struct ManyQueriesJob {
  static constexpr int kHeadSize = Layout::kHeadSize, kLaneRuns = Layout::kRuns / 4;

  const CallArguments& call;
  const CallUnit& unit;
  int split;  // -1 for a whole context
  int begin, end;

  __device__ ScoreRules rules() const { return call.rules; }
  __device__ const std::byte* keys(int column) const { return unit.keys<Layout>(unit.page(column)); }

  __device__ QueryRow row(int index) const {
    QueryRow row = unit.row(index);
    row.first = max(row.first, begin), row.end = min(row.end, end);
    return row;
  }

  __device__ __forceinline__ void load_queries(const int (&indexes)[2],
                                               typename Tiling<Layout>::Queries& queries) const {
    const int64_t heads[2] = {unit.offset_in(call.queries, row(indexes[0])),
                              unit.offset_in(call.queries, row(indexes[1]))};
    float runs[2 * kLaneRuns][kRunElements];
    call.queries.load(
        runs, [&](int i) QUERN_INLINE { return heads[i / kLaneRuns]; },
        [](int i) { return (i % kLaneRuns * 4 + place_in_quad()) * kRunElements; });
#pragma unroll
    for (int i = 0; i < 2 * kLaneRuns; ++i) queries[i / kLaneRuns][i % kLaneRuns] = round_run(runs[i]);
  }

  __device__ __forceinline__ void finish(int index, const RowSums<kHeadSize>& sums) const {
    const bool exists = index < unit.rows();
    if (split >= 0) {
      if (!exists) return;
      const auto parts = unit.partials<kHeadSize>(index);
#pragma unroll
      for (int run = 0; run < Layout::kRuns; ++run)
        parts.send(split, run * kRunElements + 2 * place_in_quad(), sums.pair(run, 1));
      if (place_in_quad() == 0) parts.send_state(split, sums.highest, sums.weight);
      return;
    }
    const QueryRow at = row(index);
    const float factor = unit.normalizer(at, sums.highest, sums.weight);
    const int64_t head = unit.offset_in(call.out, at);
#pragma unroll
    for (int run = 0; run < Layout::kRuns; run += 4) {
      float2 p[4] = {sums.pair(run, factor), sums.pair(run + 1, factor), sums.pair(run + 2, factor),
                     sums.pair(run + 3, factor)};
      gather_run(p);
      call.out.store(head, exists ? (run + place_in_quad()) * kRunElements : kHeadSize,
                     {p[0].x, p[0].y, p[1].x, p[1].y, p[2].x, p[2].y, p[3].x, p[3].y});
    }
  }
};

// The grid is [split][sequence, unit, KV head]. Later units see more pages, so they start first.
template <class Layout, bool kMayBeBiased>
__global__ void __launch_bounds__(Tiling<Layout>::kThreads, 1)
    attend_tiles(const __grid_constant__ CallArguments call) {
  extern __shared__ __align__(128) std::byte memory[];
  const int index = blockIdx.x / call.paged.kv_heads;
  await_callers_kernels();
  const CallUnit unit(call, index / call.units, blockIdx.x % call.paged.kv_heads, call.units - 1 - index % call.units);
  const Splitting splitting = unit.splitting();
  const int split = blockIdx.y;
  if (split >= splitting.count) return;
  using Job = ManyQueriesJob<Layout>;
  const Job job{call, unit, splitting.count > 1 ? split : -1, unit.begin() + splitting.start(split),
                unit.begin() + splitting.start(split + 1)};
  TiledAttention<Layout, kMayBeBiased, Job>(job, memory).run();
}

template <class Layout, bool kMayBeBiased>
void launch_tiles(const Launch& launch, const CallArguments& call) {
  const TiledBlock block = TiledBlock::of<Layout, kMayBeBiased>(launch.is_hopper());
  const dim3 blocks(call.sequences * call.units * call.paged.kv_heads, call.splits);
  launch_overlapped<attend_tiles<Layout, kMayBeBiased>>(launch, blocks, block.threads, block.shared_bytes, call);
}

void launch_units(const Launch& launch, const KvCache& cache, const CallArguments& call) {
  visit_layout(cache, [&]<class Layout>(Layout) {
    if (call.rules.is_biased) return launch_tiles<Layout, true>(launch, call);
    // The widest heads gain nothing from a kernel without biases.
    launch_tiles<Layout, Tiling<Layout>::kIsWide>(launch, call);
  });
}

}  // namespace

void attend_with_many_queries(const Launch& launch, const AttentionCall& call) {
  visit_layout(call.cache, [&]<class Layout>(Layout) {
    attend_in_units(launch, call, {TiledBlock::of<Layout>(launch.is_hopper()).rows, 1, kLeastSplitPositions},
                    launch_units);
  });
}

}  // namespace quern::cuda
