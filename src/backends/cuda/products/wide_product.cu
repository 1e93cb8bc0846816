// Each warp has a row of tiles, and a thread block takes one split of their columns for one block of tokens.
#include "backends/cuda/products/wide_product.h"

#include <cutlass/arch/reg_reconfig.h>

#include <bit>

#include "backends/cuda/overlap.cuh"
#include "backends/cuda/products/warp_rows.cuh"
#include "backends/cuda/shared_ring.cuh"
#include "backends/cuda/tiles/reader.cuh"

namespace quern::cuda {
namespace {

constexpr int kMaxSlots = 8;
// Up to this many tokens take mma rather than wgmma. With the registers and the shared memory that are then left over,
// a small kernel can run beside the product, which then needn't wait for it before it starts fetching weights.
constexpr int kFewTokens = 16;
constexpr int kSpareSharedBytes = 1 << 10;

// The slots follow, and then the codebooks. A slot has a column tile's inputs, and then each warp's weights.
struct alignas(128) Shared {
  SharedRing<kMaxSlots> ring;
};

struct Arguments : WideProduct {
  int warps;  // that multiply
  int slots, slot_bytes;
  int input_bytes, tile_bytes;  // in a slot
};

// Four 8 x 8 matrices of f16 from shared memory, as mma operands. Each lane names one of their rows.
__device__ inline uint4 load_four_matrices(const uint4* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(cute::cast_smem_ptr_to_uint(row)));
  return m;
}

// Tokens past the block's get whatever follows its inputs, and their sums are dropped.
template <class Block, int kSums>
__device__ __forceinline__ void add_tile(Tile tile, const WideInputs* inputs, float (&totals)[kSums]) {
  float sums[kSums] = {};
  const auto add_step = [&](int step, const uint32_t(&fragment)[4]) QUERN_INLINE {
    if constexpr (2 * kSums == kFewTokens) {
      const uint4 runs = load_four_matrices(inputs[lane_index() / 16].runs[2 * step] + lane_index() % 16);
      mma(reinterpret_cast<float(&)[4]>(sums[0]), fragment, runs.x, runs.y);
      mma(reinterpret_cast<float(&)[4]>(sums[4]), fragment, runs.z, runs.w);
    } else {
      group_mma<Major::K>(sums, fragment, SharedOperand<kBlockBytes, sizeof(WideInputs)>(inputs).step(step));
    }
  };
  unrolled<kTileQuarters>([&](auto quarter) QUERN_INLINE {
    constexpr bool kAddsOffsets = TileLayout<Block>::kIsCentred && quarter + 1 == kTileQuarters;
    QuarterFragments fragments;
    read_quarter<Block, quarter, CentredOffsets::kLeftOut>(tile, fragments);
    uint32_t offsets[4] = {};
    if constexpr (kAddsOffsets) read_centred_offsets<Block>(tile.bytes, offsets);
    const auto add_steps = [&]() QUERN_INLINE {
#pragma unroll
      for (int step = 0; step < kQuarterSteps; ++step) add_step(quarter * kQuarterSteps + step, fragments[step]);
      if constexpr (kAddsOffsets) add_step(WideInputs::kRuns / 2, offsets);
    };
    if constexpr (2 * kSums == kFewTokens) {
      add_steps();
    } else {
      pin(fragments);
      if constexpr (kAddsOffsets) pin(offsets);
      multiply_and_wait(sums, add_steps);
    }
  });
#pragma unroll
  for (int i = 0; i < kSums; ++i) {
    const float2 unscale = reinterpret_cast<const float2*>(inputs[i / 4].unscale)[place_in_quad()];
    totals[i] = fmaf(sums[i], i % 2 == 0 ? unscale.x : unscale.y, totals[i]);
  }
}

class Job {
 public:
  __device__ Job(const Arguments& arguments, Shared& shared)
      : arguments_(arguments),
        shared_(shared),
        block_(blockIdx.x % arguments.blocks),
        split_(blockIdx.x / arguments.blocks % arguments.splits),
        first_warp_(blockIdx.x / arguments.blocks / arguments.splits * arguments.warps) {}

  [[nodiscard]] __device__ std::byte* slot(int index) const {
    return reinterpret_cast<std::byte*>(&shared_ + 1) + index * arguments_.slot_bytes;
  }

  [[nodiscard]] __device__ int find_matrix() const {
    if (arguments_.block_matrices.table != nullptr) await_previous_kernel();
    return arguments_.block_matrices[block_];
  }

  __device__ void copy_inputs() const {
    await_previous_kernel();
    const auto* inputs = reinterpret_cast<const std::byte*>(arguments_.inputs) +
                         static_cast<size_t>(block_) * arguments_.matrix.column_tiles * arguments_.input_bytes;
    copy_columns(inputs, arguments_.input_bytes, 0, Reuse::kNormal);
  }

  __device__ void copy_weights(int matrix, int warp) const {
    const int row_tile = row_of_warp(arguments_.matrix, first_warp_ + warp).row_tile;
    copy_columns(arguments_.matrix.tile(row_tile, 0, matrix), arguments_.matrix.part_of(row_tile).tile_bytes,
                 weights_at(warp), arguments_.blocks > 1 ? Reuse::kNormal : Reuse::kNone);
  }

  template <int kSums>
  __device__ __forceinline__ void multiply(int warp) const {
    const WarpRow row = row_of_warp(arguments_.matrix, first_warp_ + warp);
    const MatrixPart& part = arguments_.matrix.part_of(row.row_tile);
    const std::byte* codebook = slot(arguments_.slots) + part.codebook_at;
    const int column_tiles = arguments_.matrix.column_tiles;
    // While a partial sum is one tile, adding it to a running total comes to the same.
    const int step = column_tiles > arguments_.partials ? arguments_.partials : arguments_.splits;
    RingPlace place;
#pragma unroll 1
    for (int first = split_; first < step; first += arguments_.splits) {
      float totals[kSums] = {};
      visit_tile_format(uniform(part.format), [&]<class Block>(std::type_identity<Block>) QUERN_INLINE {
#pragma unroll 1
        for (int tile = first; tile < column_tiles; tile += step, place.advance(arguments_.slots)) {
          const std::byte* bytes = slot(shared_.ring.acquire(place));
          add_tile<Block>({bytes + weights_at(warp), codebook}, reinterpret_cast<const WideInputs*>(bytes), totals);
          shared_.ring.release(place);
        }
      });
      if (!row.is_spare) store(row.row_tile, totals, first != split_);
    }
  }

 private:
  __device__ int weights_at(int warp) const { return arguments_.input_bytes + warp * arguments_.tile_bytes; }

  __device__ void copy_columns(const std::byte* from, int bytes, int at, Reuse reuse) const {
    RingPlace place;
#pragma unroll 1
    for (int first = split_; first < arguments_.partials; first += arguments_.splits) {
#pragma unroll 1
      for (int tile = first; tile < arguments_.matrix.column_tiles;
           tile += arguments_.partials, place.advance(arguments_.slots)) {
        const Barrier& filled = shared_.ring.reserve(place, bytes);
        bulk_copy(slot(place.slot) + at, from + static_cast<size_t>(tile) * bytes, bytes, filled, reuse);
      }
    }
  }

  template <int kSums>
  __device__ __forceinline__ void store(int row_tile, const float (&totals)[kSums], bool adds) const {
    const size_t token_stride = static_cast<size_t>(arguments_.splits) * arguments_.pairs();
    float2* sums = arguments_.sums +
                   (static_cast<size_t>(block_) * arguments_.block_tokens + 2 * place_in_quad()) * token_stride +
                   split_ * arguments_.pairs() + row_tile * kTilePairs + quad_index();
#pragma unroll
    for (int i = 0; i < kSums / 2; ++i) {
      if (i / 2 * WideInputs::kTokens >= arguments_.block_tokens) break;
      float2* at = sums + (i / 2 * WideInputs::kTokens + i % 2) * token_stride;
      const float2 pair{totals[i / 2 * 4 + i % 2], totals[i / 2 * 4 + i % 2 + 2]};
      // Only this thread adds here, so the order is fixed.
      adds ? add_without_waiting(at, pair) : void(*at = pair);
    }
  }

  const Arguments& arguments_;
  Shared& shared_;
  const int block_, split_, first_warp_;
};

// The bound for few tokens is what limits their registers.
template <int kTokens>
__global__ void __launch_bounds__(kMaxProductThreads + (kTokens == kFewTokens ? kGroupThreads : 0), 1)
    multiply_tens(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) std::byte memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Job job(arguments, shared);
  const int matrix = job.find_matrix();
  if (matrix < 0) return;
  if (threadIdx.x == 0) {
    shared.ring.initialize(arguments.warps, arguments.warps + 1);
    cutlass::arch::fence_view_async_shared();
  }
  copy_codebooks(arguments.matrix.codebooks, job.slot(arguments.slots));
  __syncthreads();
  if (const int warp = warp_index(); warp < kGroupWarps) {
    if constexpr (kTokens > kFewTokens) cutlass::arch::warpgroup_reg_dealloc<32>();
    if (threadIdx.x == 0) job.copy_inputs();
    if (const int served = served_warp(warp); served < arguments.warps) job.copy_weights(matrix, served);
  } else {
    if constexpr (kTokens > kFewTokens) cutlass::arch::warpgroup_reg_alloc<112>();
    await_previous_kernel();
    job.multiply<kTokens / 2>(warp - kGroupWarps);
  }
}

// In the time that a multiprocessor takes to fetch a tile. Inputs, the start of a job and the splits' sums cost too.
float estimated_time(const PackedMatrix& matrix, int blocks, int splits, int groups, int multiprocessors) {
  const int64_t waves = divide_up(int64_t{row_blocks_of(matrix, groups)} * splits * blocks, multiprocessors);
  const float sums = 1.5F * static_cast<float>(splits) * matrix.row_tiles * blocks / multiprocessors;
  return waves * (divide_up(matrix.column_tiles, splits) * (groups + 1.F) * kGroupWarps + 40) + sums;
}

}  // namespace

int quickest_splits(const PackedMatrix& matrix, int blocks, int multiprocessors) {
  int quickest = 1;
  float least = INFINITY;
  for (int splits = 1; splits <= std::min(kMaxSplits, matrix.column_tiles); splits *= 2) {
    for (int groups = 1; groups <= kMaxGroups; ++groups) {
      const float time = estimated_time(matrix, blocks, splits, groups, multiprocessors);
      if (time < least) least = time, quickest = splits;
    }
  }
  return quickest;
}

void multiply(const Launch& launch, const WideProduct& product) {
  const int width = std::max<int>(kFewTokens, std::bit_ceil<unsigned>(product.block_tokens));
  const auto input_bytes = [](int tokens) {
    return tokens / WideInputs::kTokens * static_cast<int>(sizeof(WideInputs));
  };
  Arguments arguments{product};
  arguments.input_bytes = input_bytes(product.block_tokens);
  arguments.tile_bytes = largest_tile_bytes(product.matrix);
  const int fixed_bytes = sizeof(Shared) + product.matrix.codebooks.bytes,
            room = launch.shared_bytes() - fixed_bytes - kSpareSharedBytes;
  const auto slot_bytes = [&](int groups) {
    return round_up(std::max(input_bytes(width), arguments.input_bytes + groups * kGroupWarps * arguments.tile_bytes),
                    128);
  };
  const auto time = [&](int groups) {
    return estimated_time(product.matrix, product.blocks, product.splits, groups, launch.multiprocessors());
  };
  int groups = 1;
  for (int more = 2; more <= kMaxGroups && 2 * slot_bytes(more) <= room; ++more) {
    if (time(more) <= time(groups)) groups = more;
  }
  arguments.warps = groups * kGroupWarps;
  arguments.slot_bytes = slot_bytes(groups);
  arguments.slots = std::min(kMaxSlots, room / arguments.slot_bytes);
  const unsigned jobs = row_blocks_of(product.matrix, groups) * product.splits * product.blocks;
  const auto launch_kernel = width == kMaxWideTokens ? launch_overlapped<multiply_tens<kMaxWideTokens>, Arguments>
                             : width == kFewTokens   ? launch_overlapped<multiply_tens<kFewTokens>, Arguments>
                                                     : launch_overlapped<multiply_tens<2 * kFewTokens>, Arguments>;
  launch_kernel(launch, jobs, (groups + 1) * kGroupThreads, fixed_bytes + arguments.slots * arguments.slot_bytes,
                arguments);
}

}  // namespace quern::cuda
