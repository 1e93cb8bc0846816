// Attention for many queries, on warpgroups. A block takes the query heads of one KV head together, so that each page
// of the cache is read once for all of them.
#pragma once

#include "backends/cuda/attention/cache.cuh"
#include "backends/cuda/attention/score_rules.cuh"
#include "backends/cuda/shared_ring.cuh"
#include "backends/cuda/warpgroup.cuh"

namespace quern::cuda {

template <class Layout, bool kMayBeBiased = false, bool kForHopper = kIsHopper>
struct Tiling {
  static constexpr bool kIsWide = Layout::kHeadSize > 128;  // so that the outputs take twice the registers
  // These work on the queries, and one more warpgroup brings them the cache.
  static constexpr int kGroups = (kForHopper ? 3 : 2) - (kIsWide ? 1 : 0);
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads;
  static constexpr int kWorkerRegisters = kIsWide ? 232 : 160, kSupplierRegisters = kIsWide ? 40 : 32;
  static constexpr int kRows = kGroups * kGroupRows;
  // A step's keys are one piece of a ring, and its values the next. The registers decide its length.
  static constexpr int kStepPages = !kForHopper || kIsWide || (kMayBeBiased && Layout::kHeadSize > 64) ? 1 : 2;

  static constexpr int kHalfSlots = (kForHopper ? 5
                                     : kIsWide  ? 2
                                                : 3) -
                                    (!Layout::kIsHalves && (kForHopper || kIsWide) ? 1 : 0);

  template <int kSlots, int kMatrixBytes>
  struct Pieces {
    SharedRing<kSlots> ring;
    alignas(128) std::byte bytes[kSlots][kStepPages * kMatrixBytes];
  };
  struct Unused {};

  struct Shared {
    Pieces<kHalfSlots, CacheLayout<Layout::kHeadSize>::kMatrixBytes> halves;
    // Not in registers: ptxas 13.0 overwrites a wgmma operand that is meant to last through the loop.
    uint4 queries[kRows / kBandRows][Layout::kRuns][kBandRows];
    std::conditional_t<Layout::kIsHalves, Unused, Pieces<2, Layout::kMatrixBytes>> quantized;
  };

  // A lane has two rows, and runs place_in_quad(), 4 more and so on of each.
  using Queries = uint4[2][Layout::kRuns / 4];
};

// A Tiling as the host needs it.
struct TiledBlock {
  int rows, threads;
  size_t shared_bytes;

  template <class Layout, bool kMayBeBiased = false>
  static TiledBlock of(bool is_hopper) {
    using Hoppers = Tiling<Layout, kMayBeBiased, true>;
    using Portable = Tiling<Layout, kMayBeBiased, false>;
    static_assert(sizeof(typename Portable::Shared) <= kPortableSharedBytes);
    return is_hopper ? TiledBlock{Hoppers::kRows, Hoppers::kThreads, sizeof(typename Hoppers::Shared)}
                     : TiledBlock{Portable::kRows, Portable::kThreads, sizeof(typename Portable::Shared)};
  }
};

// What a lane has of one of its rows when all steps are done.
template <int kHeadSize>
struct RowSums {
  const float (&outputs)[kHeadSize / 2];
  int which;
  float highest, weight;

  // Elements 8 run + 2 place_in_quad() and the next.
  __device__ float2 pair(int run, float factor) const {
    return {outputs[4 * run + 2 * which] * factor, outputs[4 * run + 2 * which + 1] * factor};
  }
};

// The job has:
//   rules(), row(index)        how each query scores; later rows see no earlier start and no earlier end
//   keys(page)                 for a page of the sequence
//   load_queries(indexes, queries)
//   finish(index, sums)        which all lanes call
template <class Layout, bool kMayBeBiased, class Job>
class TiledAttention {
  using Tiles = Tiling<Layout, kMayBeBiased>;
  static constexpr int kHeadSize = Layout::kHeadSize, kGroups = Tiles::kGroups, kStepPages = Tiles::kStepPages;

 public:
  __device__ TiledAttention(const Job& job, std::byte* memory)
      : job_(job), shared_(*reinterpret_cast<typename Tiles::Shared*>(memory)) {
    const int first = job.row(0).first, end = job.row(Tiles::kRows - 1).end;
    first_page_ = first / kPageTokens;
    last_page_ = (end - 1) / kPageTokens;
    steps_ = uniform(end > first ? (last_page_ - first_page_) / kStepPages + 1 : 0);
  }

  __device__ __forceinline__ void run() const {
    if (threadIdx.x == 0) {
      shared_.halves.ring.initialize(kGroups * kGroupWarps, Layout::kIsHalves ? 1 : kExpanders * kWarpSize);
      if constexpr (!Layout::kIsHalves) shared_.quantized.ring.initialize(kExpanders);
    }
    fence_for_hardware();
    __syncthreads();
    if (const int warp = warp_index(); warp >= kGroups * kGroupWarps) {
      give_up_registers<Tiles::kSupplierRegisters>();
      supply(warp % kGroupWarps);
    } else {
      take_registers<Tiles::kWorkerRegisters>();
      work(warp);
    }
  }

 private:
  static constexpr int kExpanders = kGroupWarps - 1;
  static constexpr int kStepPositions = kStepPages * kPageTokens;
  static constexpr int kScores = kStepPositions / 2;  // in each lane
  static constexpr int kBandBytes = CacheLayout<kHeadSize>::kBandBytes;
  using Rows = SharedOperand<kBlockBytes, kBandBytes>;
  using Values = SharedOperand<kBandBytes, kBlockBytes>;

  __device__ __forceinline__ void work(int warp) const {
    const int warpgroup = warp / kGroupWarps;
    const int indexes[2] = {16 * warp + quad_index(), 16 * warp + 8 + quad_index()};
    stage_queries(indexes, warpgroup);
    const Rows queries(shared_.queries[warpgroup * kGroupRows / kBandRows]);
    auto& pieces = shared_.halves;
    const ScoreRules rules = job_.rules().template limited<kMayBeBiased>();
    const QueryRow rows[2] = {job_.row(indexes[0]), job_.row(indexes[1])};
    // All of the warp's rows see these.
    const int open_first = job_.row(16 * warp + 15).first, open_end = job_.row(16 * warp).end;
    // Without a bias, scores are scaled on their way into exp2.
    const float late_scale = rules.is_biased ? 1 : rules.log2_scale;
    const float lowest = __fdividef(kLowestScore, fmaxf(late_scale, 1));
    Softmax softmax{{lowest, lowest}};

    if (warpgroup > 0) await_turn(warpgroup);
    float outputs[kHeadSize / 2] = {};
    for (int step = 0, first = first_page_ * kPageTokens; step < steps_; ++step, first += kStepPositions) {
      const Rows keys(pieces.bytes[pieces.ring.acquire(2 * step)]);
      float scores[kScores] = {};
      multiply_and_wait(scores, [&]() QUERN_INLINE {
#pragma unroll
        for (int i = 0; i < kHeadSize / 16; ++i) group_mma(scores, queries, keys, i);
        pass_turn(warpgroup);
      });
      pieces.ring.release(2 * step);

      const auto for_rows = [&](auto body) QUERN_INLINE {
#pragma unroll
        for (int which = 0; which < 2; ++which) {
          body(
              rows[which], first + 2 * place_in_quad(),
              [&](int i) QUERN_INLINE -> float& { return scores[element(which, i)]; },
              [](int i) { return i / 2 * 8 + i % 2; });
        }
      };
      if (rules.is_biased) for_rows([&](const auto&... row) QUERN_INLINE { rules.weigh<kScores / 2>(row...); });
      if (first < open_first || first + kStepPositions > open_end)
        for_rows([&](const auto&... row) QUERN_INLINE { rules.hide<kScores / 2>(row...); });
      softmax.update(scores, outputs, late_scale);
      uint32_t weights[kStepPositions / 16][4];
#pragma unroll
      for (int i = 0; i < kScores / 2; ++i) weights[i / 4][i % 4] = round_pair(scores[2 * i], scores[2 * i + 1]);
      pin(weights);

      const Values values(pieces.bytes[pieces.ring.acquire(2 * step + 1)]);
      await_turn(warpgroup);
      multiply_and_wait(outputs, [&]() QUERN_INLINE {
#pragma unroll
        for (int i = 0; i < kStepPositions / 16; ++i) group_mma<Major::MN>(outputs, weights[i], values, i);
      });

      pieces.ring.release(2 * step + 1);
    }
    if (warpgroup + 1 < kGroups) pass_turn(warpgroup);
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      job_.finish(indexes[which], RowSums<kHeadSize>{outputs, which, __fmul_rn(softmax.highest[which], late_scale),
                                                     lanes_sum<4>(softmax.weight[which])});
    }
  }

  // Where a lane's sums have number i of one of its rows.
  __device__ static constexpr int element(int which, int i) { return i / 2 * 4 + which * 2 + i % 2; }

  // Of the lane's two rows.
  struct Softmax {
    float highest[2];  // before scaling
    float weight[2] = {};

    // Turns scores into weights, and rescales what has been summed so far.
    __device__ __forceinline__ void update(float (&scores)[kScores], float (&outputs)[kHeadSize / 2], float scale) {
      float decay[2];
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        float bound = highest[which];
#pragma unroll
        for (int i = 0; i < kScores / 2; ++i) bound = fmaxf(bound, scores[element(which, i)]);
        bound = lanes_max<4>(bound);
        const float shift = __fmul_rn(bound, scale);
        decay[which] = fast_exp2(__fmul_rn(highest[which], scale) - shift);
        highest[which] = bound;
        weight[which] *= decay[which];
#pragma unroll
        for (int i = 0; i < kScores / 2; ++i)
          weight[which] += scores[element(which, i)] = fast_exp2(fmaf(scores[element(which, i)], scale, -shift));
      }
      if (!__any_sync(kAllLanes, decay[0] != 1 || decay[1] != 1)) return;
#pragma unroll
      for (int i = 0; i < kHeadSize / 2; ++i) outputs[i] *= decay[i / 2 % 2];
    }
  };

  // Warpgroups take turns at the tensor cores. Left alone, they fall into step and all do their softmax at once.
  __device__ static void await_turn(int group) {
    if constexpr (kIsHopper) sync_threads(2 * kGroupThreads, group);
  }
  __device__ static void pass_turn(int group) {
    if constexpr (kIsHopper) signal_threads(2 * kGroupThreads, (group + 1) % kGroups);
  }

  __device__ __forceinline__ void stage_queries(const int (&indexes)[2], int warpgroup) const {
    typename Tiles::Queries queries;
    job_.load_queries(indexes, queries);
#pragma unroll
    for (int which = 0; which < 2; ++which) {
#pragma unroll
      for (int i = 0; i < Layout::kRuns / 4; ++i)
        shared_.queries[indexes[which] / kBandRows][4 * i + place_in_quad()][quad_index()] = queries[which][i];
    }
    fence_for_hardware();
    sync_threads(kGroupThreads, kGroups + warpgroup);
  }

  // One warp copies pages. The other warps turn them into F16, if they aren't.
  __device__ __forceinline__ void supply(int warp) const {
    const bool copies = warp == kExpanders;
    if constexpr (Layout::kIsHalves) {
      if (copies) copy_pages(shared_.halves);
    } else {
      if (copies) copy_pages(shared_.quantized);
      if (warp < kExpanders) expand_pages(warp);
    }
  }

  template <class Pieces>
  __device__ __forceinline__ void copy_pages(Pieces& pieces) const {
    RingPlace place;
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      // The last page stands in for a missing one, which is hidden.
      const int own = lane_index() % kStepPages;
      const std::byte* keys = job_.keys(min(first_page_ + step * kStepPages + own, last_page_));
#pragma unroll
      for (int matrix = 0; matrix < 2; ++matrix, place.advance(std::extent_v<decltype(pieces.bytes)>)) {
        const Copy copy{pieces.bytes[place.slot] + own * Layout::kMatrixBytes, keys + matrix * Layout::kMatrixBytes,
                        Layout::kMatrixBytes};
        start_copies(kStepPages, copy, pieces.ring.reserve(place));
      }
    }
    finish_copies();
  }

  // A warp takes a band at a time.
  __device__ __forceinline__ void expand_pages(int warp) const {
#pragma unroll 1
    for (uint32_t piece = 0; piece < 2 * steps_; ++piece) {
      const std::byte* from = shared_.quantized.bytes[shared_.quantized.ring.acquire(piece)];
      const Barrier& filled = shared_.halves.ring.reserve(piece);
#pragma unroll 1
      for (int band = warp; band < kStepPages * kPageBands; band += kExpanders) {
        auto* to = reinterpret_cast<uint4*>(shared_.halves.bytes[piece % Tiles::kHalfSlots] + band * kBandBytes) +
                   lane_index();
        typename Layout::Run runs[Layout::kRuns / 4];
#pragma unroll
        for (int i = 0; i < Layout::kRuns / 4; ++i)
          runs[i] = Layout::read(from, {band, lane_index() % kBandRows, lane_index() / kBandRows}, {0, 0, 4 * i});
#pragma unroll
        for (int i = 0; i < Layout::kRuns / 4; ++i) to[i * kWarpSize] = runs[i].halves();
      }
      fence_for_hardware();
      shared_.quantized.ring.release(piece);
      filled.arrive();
    }
  }

  const Job& job_;
  typename Tiles::Shared& shared_;
  int first_page_, last_page_, steps_;
};

}  // namespace quern::cuda
