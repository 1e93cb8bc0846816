// Each warp has a row of tiles, and a thread block takes one split of their columns for one block of tokens.
#include "backends/cuda/products/wide_product.h"

#include <algorithm>
#include <array>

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

// Kernels exist for these numbers of tokens.
using Widths = std::integer_sequence<int, kFewTokens, 32, 64, 80, kMaxWideTokens>;

// Each token takes a register of every thread that multiplies.
constexpr int most_groups(int width) { return width <= 64 ? kMaxGroups : width <= 80 ? 3 : 2; }
constexpr int registers_of(int width) { return width <= 64 ? 112 : width <= 80 ? 160 : 232; }

// The slots follow, and then the codebooks. A slot has a column tile's inputs, and then each warp's weights.
struct alignas(128) Shared {
  SharedRing<kMaxSlots> ring;
};

struct Arguments : WideProduct {
  int warps;  // that multiply
  int slots, slot_bytes;
  int input_bytes, tile_bytes;  // in a slot
};

// Tokens past the block's get whatever follows its inputs, and their sums are dropped.
template <class Block, int kSums>
__device__ __forceinline__ void add_tile(Tile tile, const WideInputs* inputs, float (&totals)[kSums]) {
  float sums[kSums] = {};
  const auto add_step = [&](int step, const uint32_t(&fragment)[4]) QUERN_INLINE {
    const SharedOperand<kBlockBytes, sizeof(WideInputs)> operand(inputs);
    if constexpr (2 * kSums == kFewTokens) {
      warp_mma<Major::K>(sums, fragment, operand, step);
    } else {
      group_mma<Major::K>(sums, fragment, operand, step);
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
    copy_columns(inputs, arguments_.input_bytes, 0, [](Copy copy, const Barrier& filled) { start_copy(copy, filled); });
  }

  __device__ void copy_weights(int matrix, ServedWarps served) const {
    const int row_tile = row_of_warp(arguments_.matrix, first_warp_ + served.own).row_tile;
    const Reuse reuse = arguments_.blocks > 1 ? Reuse::kNormal : Reuse::kNone;
    copy_columns(arguments_.matrix.tile(row_tile, 0, matrix), arguments_.matrix.part_of(row_tile).tile_bytes,
                 weights_at(served.own),
                 [&](Copy copy, const Barrier& filled) { start_copies(served.count, copy, filled, reuse); });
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

  template <class Start>
  __device__ void copy_columns(const std::byte* from, uint32_t bytes, int at, Start start) const {
    RingPlace place;
#pragma unroll 1
    for (int first = split_; first < arguments_.partials; first += arguments_.splits) {
#pragma unroll 1
      for (int tile = first; tile < arguments_.matrix.column_tiles;
           tile += arguments_.partials, place.advance(arguments_.slots)) {
        start({slot(place.slot) + at, from + static_cast<size_t>(tile) * bytes, bytes}, shared_.ring.reserve(place));
      }
    }
    finish_copies();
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
__global__ void __launch_bounds__((most_groups(kTokens) + (kTokens == kFewTokens ? 2 : 1)) * kGroupThreads, 1)
    multiply_tens(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) std::byte memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Job job(arguments, shared);
  const int matrix = job.find_matrix();
  if (matrix < 0) return;
  if (threadIdx.x == 0) {
    shared.ring.initialize(arguments.warps, 1 + kWeightCopiers);
    fence_for_hardware();
  }
  copy_codebooks(arguments.matrix.codebooks, job.slot(arguments.slots));
  __syncthreads();
  if (const int warp = warp_index(); warp < kGroupWarps) {
    if constexpr (kTokens > kFewTokens) give_up_registers<32>();
    warp == 0 ? job.copy_inputs() : job.copy_weights(matrix, {warp - 1, arguments.warps});
  } else if constexpr (kTokens <= most_wide_tokens(kIsHopper)) {
    if constexpr (kTokens > kFewTokens) take_registers<registers_of(kTokens)>();
    await_previous_kernel();
    job.multiply<kTokens / 2>(warp - kGroupWarps);
  }
}

template <int... kWidths>
auto narrowest_kernel(int tokens, std::integer_sequence<int, kWidths...> /*widths*/) {
  const std::array kernels{std::pair{kWidths, &launch_overlapped<multiply_tens<kWidths>, Arguments>}...};
  return *std::ranges::find_if(kernels, [&](const auto& kernel) { return kernel.first >= tokens; });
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
  const auto [width, launch_kernel] = narrowest_kernel(product.block_tokens, Widths{});
  const auto input_bytes = [](int tokens) {
    return tokens / WideInputs::kTokens * static_cast<int>(sizeof(WideInputs));
  };
  Arguments arguments{product};
  arguments.input_bytes = input_bytes(product.block_tokens);
  arguments.tile_bytes = product.matrix.largest_tile_bytes();
  const int fixed_bytes = sizeof(Shared) + product.matrix.codebooks.bytes,
            room = launch.shared_bytes() - fixed_bytes - kSpareSharedBytes;
  const int read_bytes = input_bytes(width);
  const auto slot_bytes = [&](int groups) {
    return round_up(std::max(read_bytes, arguments.input_bytes + groups * kGroupWarps * arguments.tile_bytes), 128);
  };
  const auto time = [&](int groups) {
    return estimated_time(product.matrix, product.blocks, product.splits, groups, launch.multiprocessors());
  };
  int groups = 1;
  for (int more = 2; more <= most_groups(width) && 2 * slot_bytes(more) <= room; ++more) {
    if (time(more) <= time(groups)) groups = more;
  }
  arguments.warps = groups * kGroupWarps;
  arguments.slot_bytes = slot_bytes(groups);
  arguments.slots = std::min(kMaxSlots, room / arguments.slot_bytes);
  const unsigned jobs = row_blocks_of(product.matrix, groups) * product.splits * product.blocks;
  launch_kernel(launch, jobs, (groups + 1) * kGroupThreads, fixed_bytes + arguments.slots * arguments.slot_bytes,
                arguments);
}

}  // namespace quern::cuda
