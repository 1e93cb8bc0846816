// Attention for a few queries. A block takes a bundle of queries that share a KV head, over some splits of their
// context. It uses mma and plain loads, and little shared memory.
//
// The steps of a split are dealt out to eight members in turn. Each member is one warp, or a warp in each of several
// teams, which share out the width of the values. The results are the same bits either way.
#pragma once

#include "backends/cuda/attention/cache.cuh"
#include "backends/cuda/attention/partials.cuh"

namespace quern::cuda {

constexpr int kBundleRows = 8;      // the narrow side of an mma
constexpr int kStepPositions = 16;  // what a warp takes at a time
constexpr int kSplitMembers = 8;
constexpr int kRoundPositions = kStepPositions * kSplitMembers;
static_assert(kRoundPositions == Splitting::kUnit);
// A warp's loads cover this much of the values' width at a time.
constexpr int kSliceValues = 64;

template <int kHeadSize>
struct SplitScratch {
  alignas(16) half queries[kBundleRows][kHeadSize + 32];  // padded against bank conflicts
  uint4 newest[2][kHeadSize / kRunElements];              // room for a key and a value that the cache doesn't have yet
  alignas(16) float partials[kBundleRows][kSplitMembers][partial_floats(kHeadSize)];

  // Only the rows in use need room.
  static constexpr int bytes(int rows) {
    return offsetof(SplitScratch, partials) + std::min(rows, kBundleRows) * sizeof(partials[0]);
  }
};

// The keys and some slices of the values of 16 positions, as mma operands. Score column 2t + e of each half is position
// t + 4e, so that a quad's loads of values are neighbours.
template <class Layout, int kSlices>
struct CacheStep {
  typename Layout::Run keys[2][Layout::kRuns / 4];
  typename Layout::Run values[kSlices][4];

  // Calls visit(run, kind, lane, fixed) for the lane's runs, each of which is at the sum of the two places.
  template <class Visit>
  __device__ __forceinline__ void for_each(int first_slice, Visit visit) {
#pragma unroll
    for (int band = 0; band < 2; ++band) {
#pragma unroll
      for (int j = 0; j < Layout::kRuns / 4; ++j) {
        visit(keys[band][j], HeadKind::kKey, RunPlace{0, quad_index() / 2 + quad_index() % 2 * 4, place_in_quad()},
              RunPlace{band, 0, 4 * j});
      }
    }
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        visit(values[slice][i], HeadKind::kValue, RunPlace{0, place_in_quad(), 8 * first_slice + quad_index()},
              RunPlace{i / 2, i % 2 * 4, 8 * slice});
      }
    }
  }
};

// A warp's online softmax. Quad r has the scores of row r; the outputs are transposed, with two rows in each lane.
template <class Layout, int kSlices>
struct RunningAttention {
  float outputs[kSlices][kSliceValues / 16][4] = {};
  float highest = kLowestScore;
  float weight = 0;

  // Calls on_keys_used() as soon as it may overwrite them.
  template <class OnKeysUsed>
  __device__ __forceinline__ void add(const CacheStep<Layout, kSlices>& step, int first, const half* query,
                                      const QueryRow& row, const ScoreRules& rules, OnKeysUsed on_keys_used) {
    float products[2][4] = {};
#pragma unroll
    for (int j = 0; j < Layout::kRuns / 4; ++j) {
      const uint4 q = reinterpret_cast<const uint4*>(query)[4 * j + place_in_quad()];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint4 key = step.keys[i][j].halves();
        mma(products[i], {q.x, 0, q.y, 0}, key.x, key.y);
        mma(products[i], {q.z, 0, q.w, 0}, key.z, key.w);
      }
    }
    on_keys_used();
    float scores[4] = {products[0][0], products[0][1], products[1][0], products[1][1]};
    const auto score = [&](int i) QUERN_INLINE -> float& { return scores[i]; };
    const auto offset = [](int i) { return 4 * i; };
    rules.weigh<4>(row, first + place_in_quad(), score, offset);
    rules.hide<4>(row, first + place_in_quad(), score, offset);
    const float bound = lanes_max<4>(fmaxf(fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3])), highest));
    const float decay = fast_exp2(highest - bound);
    highest = bound;
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[i] = fast_exp2(scores[i] - bound);
    weight = fmaf(weight, decay, (scores[0] + scores[1]) + (scores[2] + scores[3]));

    const float decays[2] = {__shfl_sync(kAllLanes, decay, 8 * place_in_quad()),
                             __shfl_sync(kAllLanes, decay, 8 * place_in_quad() + 4)};
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const auto& runs = step.values[slice];
      const uint4 values[4] = {runs[0].halves(), runs[1].halves(), runs[2].halves(), runs[3].halves()};
#pragma unroll
      for (int j = 0; j < kSliceValues / 16; ++j) {
        const auto word = [&](int i) QUERN_INLINE { return word_of(values[i], j); };
#pragma unroll
        for (int i = 0; i < 4; ++i) outputs[slice][j][i] *= decays[i % 2];
        mma(outputs[slice][j],
            {__byte_perm(word(0), word(1), 0x5410), __byte_perm(word(0), word(1), 0x7632),
             __byte_perm(word(2), word(3), 0x5410), __byte_perm(word(2), word(3), 0x7632)},
            round_pair(scores[0], scores[1]), round_pair(scores[2], scores[3]));
      }
    }
  }

  __device__ __forceinline__ void store(SplitScratch<Layout::kHeadSize>& scratch, int first_slice, int member,
                                        int rows) const {
    const float total = lanes_sum<4>(weight);
    if (first_slice == 0 && quad_index() < rows && place_in_quad() == 0) {
      *reinterpret_cast<float2*>(&scratch.partials[quad_index()][member][Layout::kHeadSize]) = {highest, total};
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (2 * place_in_quad() + i >= rows) break;
      float* row = scratch.partials[2 * place_in_quad() + i][member] + first_slice * kSliceValues + 8 * quad_index();
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        const auto& sums = outputs[slice];
#pragma unroll
        for (int j = 0; j < kSliceValues / 16; j += 2) {
          *reinterpret_cast<float4*>(row + slice * kSliceValues + 2 * j) = {sums[j][i], sums[j][2 + i], sums[j + 1][i],
                                                                            sums[j + 1][2 + i]};
        }
      }
    }
  }
};

// Gives a warp the members' results for its row.
template <int kHeadSize, class Job>
__device__ __forceinline__ void finish_split(const Job& job, const SplitScratch<kHeadSize>& scratch, int split,
                                             int row) {
#pragma unroll
  for (int start = 0; start < kHeadSize; start += kPartialElements) {
    const int element = start + lane_element(kHeadSize);
    Partial parts[kSplitMembers];
#pragma unroll
    for (int i = 0; i < kSplitMembers; ++i) {
      const float* sums = scratch.partials[row][i];
      parts[i] = {*reinterpret_cast<const float4*>(sums + element), sums[kHeadSize], sums[kHeadSize + 1]};
    }
    job.finish(split, row, start + 4 * lane_index(), parts);
  }
}

// Consecutive splits of a context. Loads run on from one into the next.
struct SplitRun {
  Splitting all;
  int first;
  int begin, end;  // in positions

  // `origin` is where the context starts, at the start of a page.
  __device__ SplitRun(Splitting splitting, int first, int count, int origin = 0)
      : all(splitting),
        first(first),
        begin(uniform(origin + all.start(first))),
        end(uniform(origin + all.start(first + count))) {}

  __device__ static SplitRun share(Splitting splitting, int index, int shares, int origin = 0) {
    const int first = index * splitting.count / shares;
    return {splitting, first, (index + 1) * splitting.count / shares - first, origin};
  }

  __device__ int end_of(int split) const { return uniform(begin - all.start(first) + all.start(split + 1)); }
};

// The job has:
//   splits, rows            a SplitRun, and the number of queries
//   kIsOneSplit             whether the run always is, and its queries are slow to come
//   rules(), row(index)     how each query scores
//   page_at(position), keys(page), is_stored(lane, fixed), reuse()
//                           where the cache is, which runs aren't padding, and whether L2 should keep it
//   stage_queries(scratch, warp), await_members()
//                           which both end with a barrier
//   amend(step, first_slice, first, scratch)
//                           replaces the rows of a step that the cache can't be trusted with
//   finish(split, index, element, parts)
//                           takes the members' results for a row
template <class Layout, int kTeams, class Job>
__device__ __forceinline__ void attend_to_splits(const Job& job, SplitScratch<Layout::kHeadSize>& scratch, int warp) {
  constexpr int kHeadSize = Layout::kHeadSize, kSlices = divide_up(kHeadSize / kSliceValues, kTeams);
  constexpr int kStepBytes = kStepPositions / kBandRows * Layout::kBandBytes;
  const int first_slice = kTeams == 1 ? 0 : warp / kSplitMembers * kSlices, member = warp % kSplitMembers;
  const bool has_values = first_slice * kSliceValues < kHeadSize;
  const int end = job.splits.end;

  const auto page_at = [&](int position) { return position < end ? job.page_at(position) : 0; };
  const auto step_at = [&](auto page, int position) {
    return job.keys(page) + (position & (kPageTokens - 1)) / kStepPositions * kStepBytes;
  };
  CacheStep<Layout, kSlices> step{};
  const auto load = [&](HeadKind wanted, auto page, int position) QUERN_INLINE {
    if (position >= end) return;
    const std::byte* matrix = step_at(page, position) + Layout::offset_of(wanted);
    step.for_each(first_slice, [&](auto& run, HeadKind kind, RunPlace lane, RunPlace fixed) QUERN_INLINE {
      if (kind == wanted && job.is_stored(lane.run, fixed.run)) run = Layout::load(matrix, lane, fixed, job.reuse());
    });
  };

  // The cache is on its way while the queries are made. Prefetching any further only slows a long context.
  int first = has_values ? job.splits.begin + member * kStepPositions : end;
  const auto first_page = page_at(first);
  auto next_page = page_at(first + kRoundPositions);
  load(HeadKind::kKey, first_page, first), load(HeadKind::kValue, first_page, first);
  if constexpr (Job::kIsOneSplit) {
    const int position = first + (1 + lane_index() / 2) * kRoundPositions;
    if (position < end && first_slice == 0 && lane_index() < 4)
      prefetch_to_l2(step_at(page_at(position), position) + lane_index() % 2 * Layout::kMatrixBytes, kStepBytes);
  }
  job.stage_queries(scratch, warp);

  const int index = min(quad_index(), job.rows - 1);
  const QueryRow row = job.row(index);
#pragma unroll 1
  for (int split = job.splits.first;; ++split) {
    const int split_end = Job::kIsOneSplit ? end : job.splits.end_of(split);
    RunningAttention<Layout, kSlices> running;
    while (first < split_end) {
      const int next = first + kRoundPositions;
      job.amend(step, first_slice, first, scratch);
      running.add(step, first, scratch.queries[index], row, job.rules(),
                  [&]() QUERN_INLINE { load(HeadKind::kKey, next_page, next); });
      load(HeadKind::kValue, next_page, next);
      next_page = page_at(next + kRoundPositions);
      first = next;
    }
    if constexpr (!Job::kIsOneSplit) {
      if (split > job.splits.first) __syncthreads();  // the last split's results have been read
    }
    if (has_values) running.store(scratch, first_slice, member, job.rows);
    job.await_members();
    if (warp < job.rows) finish_split(job, scratch, split, warp);
    if (split_end == end) return;
  }
}

}  // namespace quern::cuda
