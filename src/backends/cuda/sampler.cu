// Carries out draws (draw.h) on the device. A cluster of blocks shares a row of logits, and finds the exact cut-offs
// of top-k and top-p by narrowing a histogram. All sums are of integers, so their order doesn't matter.
#include "backends/cuda/sampler.h"

#include <cfloat>
#include <climits>

#include "backends/cuda/cluster.cuh"
#include "backends/cuda/primitives.cuh"
#include "backends/rank.h"

namespace quern::cuda {
namespace {

constexpr int kBlocks = 8;
constexpr int kThreads = 1024;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kClusterWarps = kBlocks * kWarps;
constexpr int kBinBits = 10;
static_assert(1 << kBinBits == kThreads);

// The total is under 2^58. The hardware adds only 32 bits at a time.
__device__ uint64_t warp_total(uint64_t value) {
  return (uint64_t{__reduce_add_sync(kAllLanes, static_cast<uint32_t>(value >> 26))} << 26) +
         __reduce_add_sync(kAllLanes, static_cast<uint32_t>(value) & 0x3ffffff);
}

// The bin in which a running total reaches its target.
struct Crossing {
  uint32_t bin;
  uint64_t before, within;
};

// Arrays come in two sets, used in turn, so that one barrier is enough for each use.
struct Shared {
  uint64_t warp_values[2][kClusterWarps];
  // Weights are added in two parts, since only 32-bit additions are atomic in hardware.
  uint2 bins[2][kThreads];
  uint64_t warp_totals[kWarps];
  Crossing crossing;
};

class Cluster {
 public:
  __device__ explicit Cluster(Shared& shared) : shared_(shared) {}

  // Lane i gets the values of warps i, i + 32 and so on, folded together.
  template <class Fold>
  __device__ uint64_t gather(uint64_t warp_value, Fold fold) {
    uint64_t* values = shared_.warp_values[value_turn_ ^= 1];
    if (lane_index() < kBlocks) {
      *in_block(values + blockIdx.x * kWarps + threadIdx.x / kWarpSize, lane_index()) = warp_value;
    }
    sync_cluster();
    uint64_t folded = values[lane_index()];
#pragma unroll
    for (int block = 1; block < kBlocks; ++block) folded = fold(folded, values[block * kWarps + lane_index()]);
    return folded;
  }

  __device__ uint64_t sum(uint64_t value) {
    return warp_total(gather(warp_total(value), [](uint64_t a, uint64_t b) { return a + b; }));
  }

  // The highest of each warp's `first`, and of their `second`.
  __device__ uint2 both_highest(uint32_t first, uint32_t second) {
    const uint64_t folded = gather(uint64_t{first} << 32 | second, [](uint64_t a, uint64_t b) {
      return max(a >> 32, b >> 32) << 32 | max(static_cast<uint32_t>(a), static_cast<uint32_t>(b));
    });
    return {__reduce_max_sync(kAllLanes, static_cast<uint32_t>(folded >> 32)),
            __reduce_max_sync(kAllLanes, static_cast<uint32_t>(folded))};
  }

  // The lowest token of those with the highest score.
  __device__ Token best(uint32_t score, Token token) {
    const auto over_warp = [](uint64_t key) {
      const uint32_t high = __reduce_max_sync(kAllLanes, static_cast<uint32_t>(key >> 32));
      return uint64_t{high} << 32 | __reduce_max_sync(kAllLanes, key >> 32 == high ? static_cast<uint32_t>(key) : 0);
    };
    const auto higher = [](RankKey a, RankKey b) { return max(a, b); };
    return index_of(over_warp(gather(over_warp(key_of(score, token)), higher)));
  }

  // fill(add) calls add(bin, weight). The bin is kThreads if the weights fall short of `target`.
  template <class Fill>
  __device__ Crossing find_crossing(uint64_t target, Fill fill) {
    uint2* bins = shared_.bins[bin_turn_ ^= 1];
    bins[threadIdx.x] = {0, 0};
    __syncthreads();
    if (threadIdx.x == 0) shared_.crossing = {kThreads, 0, 0};
    fill([&](uint32_t bin, uint64_t weight) {
      atomicAdd(&bins[bin].x, static_cast<uint32_t>(weight) & 0xffff);
      if (weight > 0xffff) atomicAdd(&bins[bin].y, static_cast<uint32_t>(weight >> 16));
    });
    sync_cluster();

    uint64_t within = 0;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const uint2 parts = *in_block(bins + threadIdx.x, block);
      within += parts.x + (uint64_t{parts.y} << 16);
    }
    uint64_t through = within;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const uint64_t earlier = __shfl_up_sync(kAllLanes, through, distance);
      if (lane_index() >= distance) through += earlier;
    }
    if (lane_index() == kWarpSize - 1) shared_.warp_totals[threadIdx.x / kWarpSize] = through;
    __syncthreads();
    through += warp_total(lane_index() < threadIdx.x / kWarpSize ? shared_.warp_totals[lane_index()] : 0);
    if (through >= target && through - within < target) shared_.crossing = {threadIdx.x, through - within, within};
    __syncthreads();
    return shared_.crossing;
  }

 private:
  Shared& shared_;
  int value_turn_ = 0, bin_turn_ = 0;
};

// A thread's share of a row. After the first pass it comes from L1.
class Logits {
 public:
  // Tokens go to blocks in runs of this many.
  static constexpr int kBlockRun = 4 * kThreads;

  __device__ Logits(const float* row, int vocabulary) : row_(row), vocabulary_(vocabulary) {
    for_each([&](float logit, Token) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(highest_) : "f"(logit)); });
  }

  [[nodiscard]] __device__ float highest() const { return highest_; }

  // Calls visit(logit, token) for those of this rank or more.
  template <class Visit>
  __device__ void for_each_from(uint32_t rank, Visit visit) const {
    const float lowest = value_of_rank(rank);
    if (highest_ < lowest) return;
    for_each([&](float logit, Token token) {
      if (logit >= lowest) visit(logit, token);
    });
  }

 private:
  template <class Visit>
  __device__ void for_each(Visit visit) const {
#pragma unroll 2
    for (Token first = blockIdx.x * kBlockRun + 4 * threadIdx.x; first < vocabulary_; first += kBlocks * kBlockRun) {
      const float4 values = *reinterpret_cast<const float4*>(row_ + first);
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(first + i < vocabulary_ ? (&values.x)[i] : -INFINITY, first + i);
    }
  }

  const float* row_;
  int vocabulary_;
  float highest_ = -INFINITY;
};

static_assert(divide_up(kMaxVocabulary, kBlocks* Logits::kBlockRun) * Logits::kBlockRun <= 0xffff);

// The rank, from `low` to `high`, that keeps the fewest logits whose weights reach `target`.
template <class Weight>
__device__ uint32_t cut_off(Cluster& cluster, const Logits& logits, uint32_t low, uint32_t high, uint64_t target,
                            Weight weight) {
  while (low < high) {
    const int shift = max(0, 32 - __clz(high - low) - kBinBits);
    const Crossing crossing = cluster.find_crossing(target, [&](auto add) {
      logits.for_each_from(low, [&](float logit, Token) {
        if (rank_of(logit) <= high) add((high - rank_of(logit)) >> shift, weight(logit));
      });
    });
    if (crossing.bin == kThreads) break;
    high -= crossing.bin << shift;
    low = high - min(high - low, (1U << shift) - 1);
    target -= crossing.before;
    // All of the bin is needed if even its lightest logit can't be spared.
    if (crossing.within - target < weight(value_of_rank(low))) break;
  }
  return low;
}

__global__ void __cluster_dims__(kBlocks) __launch_bounds__(kThreads) draw_token(const DrawArguments arguments) {
  __shared__ Shared shared;
  const DrawTask task = arguments.tasks[blockIdx.y];
  const Sampling& sampling = task.sampling;
  float* const row = arguments.logits + static_cast<size_t>(task.row) * arguments.stride;
  for (int i = threadIdx.x; i < task.seen_count; i += kThreads) {
    const auto [token, count] = arguments.seen[task.first_seen + i];
    if (token / Logits::kBlockRun % kBlocks == blockIdx.x) row[token] = penalized(row[token], count, sampling);
  }
  sync_cluster();  // which also makes sure that every block's shared memory exists

  Cluster cluster(shared);
  const Logits logits(row, arguments.vocabulary);
  const uint32_t warp_top = __reduce_max_sync(kAllLanes, rank_of(logits.highest()));
  const auto [top, not_lowest_warp_top] = cluster.both_highest(warp_top, ~warp_top);
  const float highest = value_of_rank(top);
  const bool is_first = blockIdx.x == 0 && threadIdx.x == 0;
  if (!isfinite(highest)) {
    if (is_first) *task.answer = kNoToken;
    return;
  }

  const bool is_greedy = sampling.temperature == 0;
  uint32_t kept = is_greedy ? top : rank_of(-FLT_MAX);
  if (sampling.top_k > 0 && sampling.top_k < arguments.vocabulary) {
    // Every warp has a logit as high as the lowest warp's top.
    if (sampling.top_k <= kClusterWarps) kept = max(kept, ~not_lowest_warp_top);
    kept = cut_off(cluster, logits, kept, top, sampling.top_k, [](float) { return uint64_t{1}; });
  }
  const uint32_t floor = max(kept, rank_of(min_p_floor(highest, sampling)));
  if (sampling.top_p < 1 && floor < top) {
    // What min-p drops still counts toward the mass that top-p takes its share of.
    const auto mass = [&](float logit) { return relative_mass(logit, highest); };
    uint64_t total = 0;
    logits.for_each_from(kept, [&](float logit, Token) { total += mass(logit); });
    kept = cut_off(cluster, logits, floor, top, top_p_mass(cluster.sum(total), sampling), mass);
  }

  uint32_t best_score = 0;
  Token best = INT_MAX;
  logits.for_each_from(max(kept, floor), [&](float logit, Token token) {
    const uint32_t score = rank_of(is_greedy ? 0 : draw_score(logit, highest, token, task.position, sampling));
    if (score > best_score) best_score = score, best = token;
  });
  best = cluster.best(best_score, best);
  if (is_first) *task.answer = best;
}

}  // namespace

void draw_tokens(const Queue& queue, const DrawArguments& arguments, int tasks) {
  if (tasks == 0) return;
  draw_token<<<dim3(kBlocks, tasks), kThreads, 0, queue.stream()>>>(arguments);
  check(cudaGetLastError(), "launching the sampler");
}

}  // namespace quern::cuda
