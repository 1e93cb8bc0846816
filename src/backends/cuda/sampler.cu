// Carries out draws (draw.h) on the device. Many blocks find the highest logit of each segment of a row. The last one
// to finish uses those to gather the few candidates that can survive, and finds the exact cut-offs by bisection.
#include "backends/cuda/sampler.h"

#include <algorithm>
#include <cfloat>
#include <climits>

#include "backends/cuda/primitives.cuh"

namespace quern::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kSegmentTokens = 4 * kWarpSize;
constexpr int kBlockTokens = kWarps * kSegmentTokens;
constexpr int kMaxDraws = 16;  // in one launch

__host__ __device__ int segments_of(int vocabulary) { return divide_up(vocabulary, kSegmentTokens); }
// A draw's scratch space: every segment, the chosen ones, and the tokens chosen from those.
__host__ __device__ size_t candidates_for(int vocabulary) { return 2 * segments_of(vocabulary) + vocabulary; }

// An integer that orders as the float does.
__device__ uint32_t rank_of(float value) {
  const uint32_t bits = __float_as_uint(value + 0.F);  // -0 becomes 0
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000;
}
__device__ float logit_of(uint32_t rank) { return __uint_as_float(rank >> 31 != 0 ? rank & 0x7fffffff : ~rank); }

// Combines a value from each thread, for all threads.
class BlockReducer {
 public:
  using Slots = uint64_t[2][kWarps];  // two sets in turn make one barrier enough

  __device__ explicit BlockReducer(Slots& slots) : slots_(slots) {}

  __device__ uint32_t max(uint32_t value) {
    return reduce(value, [](uint64_t v) { return __reduce_max_sync(kAllLanes, static_cast<uint32_t>(v)); });
  }
  __device__ uint32_t min(uint32_t value) { return ~max(~value); }
  // The total is under 2^58. The hardware adds only 32 bits at a time.
  __device__ uint64_t sum(uint64_t value) {
    return reduce(value, [](uint64_t v) {
      return (uint64_t{__reduce_add_sync(kAllLanes, static_cast<uint32_t>(v >> 26))} << 26) +
             __reduce_add_sync(kAllLanes, static_cast<uint32_t>(v) & 0x3ffffff);
    });
  }

 private:
  template <class OverWarp>
  __device__ uint64_t reduce(uint64_t value, OverWarp over_warp) {
    uint64_t* slots = slots_[turn_ ^= 1];
    value = over_warp(value);
    if (lane_index() == 0) slots[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    return over_warp(lane_index() < kWarps ? slots[lane_index()] : 0);
  }

  Slots& slots_;
  int turn_ = 0;
};

struct Row {
  float* logits;
  int vocabulary;

  // The lane's four logits of the segment that starts at `first`. Other blocks have penalized them, so L1 is no use.
  __device__ float4 load(Token first) const {
    const Token token = first + 4 * lane_index();
    const float4 v = __ldcg(reinterpret_cast<const float4*>(logits + (token < vocabulary ? token : 0)));
    const auto within = [&](int i, float logit) { return token + i < vocabulary ? logit : -INFINITY; };
    return {within(0, v.x), within(1, v.y), within(2, v.z), within(3, v.w)};
  }

  // Calls visit(candidate) on this thread's share of the listed segments.
  template <class Visit>
  __device__ void for_each_in(const Candidate* segments, int count, Visit visit) const {
    constexpr int kInFlight = 8;
    for (int index = threadIdx.x / kWarpSize; index < count; index += kInFlight * kWarps) {
      Token firsts[kInFlight];
      float4 values[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        firsts[i] = index + i * kWarps < count ? segments[index + i * kWarps].token : vocabulary;
        values[i] = load(firsts[i]);
      }
#pragma unroll
      for (int i = 0; i < 4 * kInFlight; ++i)
        visit(Candidate{(&values[i / 4].x)[i % 4], firsts[i / 4] + 4 * lane_index() + i % 4});
    }
  }
};

class Candidates {
 public:
  __device__ Candidates(const Candidate* list, int count, BlockReducer& block)
      : list_(list), count_(count), block_(block) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int index = i * kThreads + threadIdx.x;
      held_[i] = index < count ? list[index] : Candidate{-INFINITY, 0};
    }
  }

  template <class Visit>
  __device__ void for_each_from(uint32_t rank, Visit visit) const {
    const float lowest = logit_of(rank);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (held_[i].logit >= lowest) visit(held_[i]);
    }
#pragma unroll 4
    for (int i = kHeld * kThreads + threadIdx.x; i < count_; i += kThreads) {
      if (const Candidate candidate = list_[i]; candidate.logit >= lowest) visit(candidate);
    }
  }

  template <class Weight>
  __device__ uint64_t total_from(uint32_t rank, Weight weight) const {
    uint64_t total = 0;
    for_each_from(rank, [&](Candidate candidate) { total += weight(candidate.logit); });
    return block_.sum(total);
  }

  // The rank, from `low` to `high`, that keeps the fewest candidates whose weights reach `target`.
  template <class Weight>
  __device__ uint32_t cut_off(uint32_t low, uint32_t high, uint64_t target, Weight weight) const {
    uint64_t total_from_low = UINT64_MAX, total_above_high = 0;
    // Once the two differ by less than any two candidates would weigh, only the last one to keep lies between.
    while (low < high && total_from_low - total_above_high >= 2 * weight(logit_of(low))) {
      const uint32_t middle = high - (high - low) / 2;
      const uint64_t total = total_from(middle, weight);
      if (total == target) return middle;
      if (total > target) {
        low = middle, total_from_low = total;
      } else {
        high = middle - 1, total_above_high = total;
      }
    }
    return low;
  }

 private:
  static constexpr int kHeld = 5;

  const Candidate* list_;
  int count_;
  BlockReducer& block_;
  Candidate held_[kHeld];  // most often, all of a thread's
};

// Penalizes the block's part of the row and notes its segments. True in the block that finishes last.
__device__ bool survey(const DrawArguments& arguments, const DrawTask& task, Row row, Candidate* segments) {
  for (int i = threadIdx.x; i < task.seen_count; i += kThreads) {
    const auto [token, count] = arguments.seen[task.first_seen + i];
    if (token / kBlockTokens == blockIdx.x) row.logits[token] = penalized(row.logits[token], count, task.sampling);
  }
  __syncthreads();
  const int segment = blockIdx.x * kWarps + threadIdx.x / kWarpSize;
  const float4 v = row.load(segment * kSegmentTokens);
  const auto rank = [](float logit) { return rank_of(isnan(logit) ? INFINITY : logit); };
  const uint32_t best = __reduce_max_sync(kAllLanes, max(max(rank(v.x), rank(v.y)), max(rank(v.z), rank(v.w))));
  if (lane_index() == 0 && segment < segments_of(row.vocabulary))
    segments[segment] = {logit_of(best), segment * kSegmentTokens};
  __syncthreads();
  bool is_last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    is_last = atomicInc(&arguments.arrivals[blockIdx.y], gridDim.x - 1) == gridDim.x - 1;  // and back at 0
    __threadfence();
  }
  return __syncthreads_or(is_last);
}

__global__ void __launch_bounds__(kThreads) draw_token(const DrawArguments arguments) {
  __shared__ BlockReducer::Slots slots;
  __shared__ int chosen_count, token_count;
  const DrawTask task = arguments.tasks[blockIdx.y];
  const Sampling& sampling = task.sampling;
  const int vocabulary = arguments.vocabulary, segment_count = segments_of(vocabulary);
  const Row row{arguments.logits + static_cast<size_t>(task.row) * arguments.stride, vocabulary};
  Candidate* const segment_list = arguments.candidates + blockIdx.y * candidates_for(vocabulary);
  Candidate *const chosen_list = segment_list + segment_count, *const token_list = chosen_list + segment_count;
  if (threadIdx.x == 0) chosen_count = token_count = 0;
  if (!survey(arguments, task, row, segment_list)) return;

  BlockReducer block(slots);
  const Candidates segments(segment_list, segment_count, block);
  uint32_t kept = rank_of(-FLT_MAX), top = rank_of(-INFINITY);
  segments.for_each_from(kept, [&](Candidate segment) { top = max(top, rank_of(segment.logit)); });
  top = block.max(top);
  const float highest = logit_of(top);
  if (!isfinite(highest)) {
    if (threadIdx.x == 0) *task.answer = kNoToken;
    return;
  }

  const bool is_greedy = sampling.temperature == 0;
  const bool has_top_k = !is_greedy && sampling.top_k > 0 && sampling.top_k < vocabulary;
  const bool has_top_p = !is_greedy && sampling.top_p < 1;
  const auto mass = [&](float logit) { return relative_mass(logit, highest); };
  const uint32_t floor = is_greedy ? top : rank_of(min_p_floor(highest, sampling));
  const auto one = [](float) { return 1; };
  // k segments reach their k-th highest, so k tokens do. What min-p drops still counts for top-p, so it can't go yet.
  kept = has_top_k ? segments.cut_off(kept, top, sampling.top_k, one) : max(kept, floor);
  segments.for_each_from(kept, [&](Candidate segment) { chosen_list[atomicAdd(&chosen_count, 1)] = segment; });
  __syncthreads();
  row.for_each_in(chosen_list, chosen_count, [&, lowest = logit_of(kept)](Candidate candidate) {
    if (candidate.logit >= lowest) token_list[atomicAdd(&token_count, 1)] = candidate;
  });
  __syncthreads();
  const Candidates candidates(token_list, token_count, block);

  if (has_top_k) kept = candidates.cut_off(kept, top, sampling.top_k, one);
  if (has_top_p) {
    uint64_t total = 0;
    if (!has_top_k)
      row.for_each_in(segment_list, segment_count, [&](Candidate candidate) { total += mass(candidate.logit); });
    total = has_top_k ? candidates.total_from(kept, mass) : block.sum(total);
    kept = candidates.cut_off(max(kept, floor), top, top_p_mass(total, sampling), mass);
  }

  uint32_t best_score = 0;
  Token best = INT_MAX;
  candidates.for_each_from(max(kept, floor), [&](Candidate candidate) {
    const uint32_t score =
        rank_of(is_greedy ? 0 : draw_score(candidate.logit, highest, candidate.token, task.position, sampling));
    if (score > best_score || (score == best_score && candidate.token < best))
      best_score = score, best = candidate.token;
  });
  const Token drawn = block.min(block.max(best_score) == best_score ? best : INT_MAX);
  if (threadIdx.x == 0) *task.answer = drawn;
}

}  // namespace

DrawArguments allocate_sampler(Arena& arena, int vocabulary, int rows, int stride) {
  return {.logits = arena.zeros<float>(static_cast<size_t>(rows) * stride),
          .stride = stride,
          .vocabulary = vocabulary,
          .candidates = arena.zeros<Candidate>(kMaxDraws * candidates_for(vocabulary)),
          .arrivals = arena.zeros<unsigned>(kMaxDraws)};
}

void draw_tokens(const Queue& queue, DrawArguments arguments, int tasks) {
  for (; tasks > 0; tasks -= kMaxDraws, arguments.tasks += kMaxDraws) {
    const dim3 blocks(divide_up(arguments.vocabulary, kBlockTokens), std::min(tasks, kMaxDraws));
    draw_token<<<blocks, kThreads, 0, queue.stream()>>>(arguments);
    check(cudaGetLastError(), "launching the sampler");
  }
}

}  // namespace quern::cuda
