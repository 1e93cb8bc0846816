// A product over many tokens. Weights are decoded into registers, as wgmma's first operand. Each warp has its own row
// of tiles, and the block shares 128 tokens of input. Blocks are persistent, and copies run ahead across jobs.
#include <cutlass/arch/reg_reconfig.h>

#include <algorithm>

#include "backends/cuda/layers.cuh"
#include "backends/cuda/prefill.h"
#include "backends/cuda/shared_ring.cuh"
#include "backends/cuda/tile.cuh"
#include "backends/cuda/warpgroup.cuh"

namespace quern::cuda {
namespace {

constexpr int kMaxGroups = 4;
constexpr int kBlockTokens = Operands::kBlockTokens;
constexpr int kPieceBytes = kBlockTokens * Operands::kPieceRuns * sizeof(uint4);  // the input for a quarter tile
constexpr int kInputSlots = 5;
constexpr int kWeightSlots = 2;
// Jobs that run together cover this many blocks of tokens, so that their inputs stay in L2.
constexpr int kBandBlocks = 8;

struct Shared {
  SharedRing<kInputSlots> input_ring;
  SharedRing<kWeightSlots> weight_ring;
  alignas(128) std::byte inputs[kInputSlots][kPieceBytes];
  // Each warp's weight slots follow.
};

struct Arguments {
  Product product;
  Operands input;
  ProductOutput output;
  int tokens;
  int warps;  // that multiply
  int row_blocks, token_blocks;
  int slot_bytes;  // the largest tile
};

struct Job {
  int row_tile;   // this warp's
  bool is_spare;  // then it only keeps its warpgroup company
  int token_block;
};

// A warpgroup multiplies tiles of one format, so each part starts a new one.
__host__ __device__ int warps_for(const MatrixPart& part) {
  return round_up(part.end_row_tile - part.first_row_tile, kGroupWarps);
}

__device__ Job job_of(const PackedMatrix& matrix, int warp, int token_block) {
  const MatrixPart* part = matrix.parts;
  for (; warp >= warps_for(*part) && part->end_row_tile < matrix.row_tiles; ++part) warp -= warps_for(*part);
  const int row_tile = part->first_row_tile + warp;
  return {min(row_tile, part->end_row_tile - 1), row_tile >= part->end_row_tile, token_block};
}

// Calls run(job) for each of the block's jobs.
template <class Run>
__device__ __forceinline__ void for_each_job(const Arguments& arguments, int warp, Run run) {
  const int band_jobs = kBandBlocks * arguments.row_blocks;
  for (int index = blockIdx.x; index < arguments.row_blocks * arguments.token_blocks; index += gridDim.x) {
    const int first_block = index / band_jobs * kBandBlocks, within = index % band_jobs;
    const int blocks = min(kBandBlocks, arguments.token_blocks - first_block);
    run(job_of(arguments.product.matrix, within / blocks * arguments.warps + warp, first_block + within % blocks));
  }
}

__device__ std::byte* weight_slot(const Arguments& arguments, Shared& shared, int warp, uint32_t slot) {
  return reinterpret_cast<std::byte*>(&shared + 1) + (warp * kWeightSlots + slot) * arguments.slot_bytes;
}

__device__ void copy_inputs(const Arguments& arguments, Shared& shared) {
  uint32_t piece = 0;
  for_each_job(arguments, 0, [&](Job job) {
    const auto* from = reinterpret_cast<const std::byte*>(arguments.input.run(job.token_block * kBlockTokens, 0));
#pragma unroll 1
    for (int i = 0; i < arguments.input.column_tiles * kTileQuarters; ++i, ++piece, from += kPieceBytes) {
      const Barrier& filled = shared.input_ring.reserve(piece, kPieceBytes);
      bulk_copy(shared.inputs[piece % kInputSlots], from, kPieceBytes, filled);
    }
  });
}

// Lane w copies for warp w.
__device__ void copy_weights(const Arguments& arguments, Shared& shared) {
  const PackedMatrix& matrix = arguments.product.matrix;
  uint32_t piece = 0;
  for_each_job(arguments, lane_index(), [&](Job job) {
    const std::byte* from = matrix.tile(job.row_tile, 0);
    const int bytes = matrix.part_of(job.row_tile).tile_bytes;
#pragma unroll 1
    for (int i = 0; i < matrix.column_tiles; ++i, ++piece, from += bytes) {
      const Barrier& filled = shared.weight_ring.reserve(piece, bytes);
      bulk_copy(weight_slot(arguments, shared, lane_index(), piece % kWeightSlots), from, bytes, filled);
    }
  });
}

// Sums a row of tiles. `tile_index` counts the block's column tiles so far.
template <class Block>
__device__ __forceinline__ void sum_row(const Arguments& arguments, Shared& shared, int warp, uint32_t tile_index,
                                        float (&sums)[64]) {
  using Input = SharedOperand<kBlockBytes, Operands::kPieceRuns * kBlockBytes>;
#pragma unroll 1
  for (const uint32_t end = tile_index + arguments.input.column_tiles; tile_index != end; ++tile_index) {
    const std::byte* tile = weight_slot(arguments, shared, warp, shared.weight_ring.acquire(tile_index));
    unrolled<kTileQuarters>([&](auto quarter) QUERN_INLINE {
      QuarterFragments fragments;
      read_quarter<Block, quarter>(tile, fragments);
      pin(fragments);
      const uint32_t piece = tile_index * kTileQuarters + quarter;
      const Input input(shared.inputs[shared.input_ring.acquire(piece)]);
      multiply_and_wait(sums, [&] {
#pragma unroll
        for (int step = 0; step < kQuarterSteps; ++step) group_mma<Major::K>(sums, fragments[step], input.step(step));
      });
      shared.input_ring.release(piece);
    });
    shared.weight_ring.release(tile_index);
  }
}

// The warp's 8 x 8 block of results, transposed: each quad then has a token's run.
__device__ void store_run(const ProductOutput& output, int first_token, int run, float first, float second) {
  uint32_t transposed;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
               : "=r"(transposed)
               : "r"(round_pair(first * output.operand_scale, second * output.operand_scale)));
  reinterpret_cast<uint32_t*>(output.operands.run(first_token, run) + quad_index())[place_in_quad()] = transposed;
}

template <Epilogue kEpilogue>
__device__ __forceinline__ void finish(const Arguments& arguments, Job job, const float (&sums)[64]) {
  const Product& product = arguments.product;
  const ProductOutput& output = arguments.output;
  const float4 factors = __ldg(product.matrix.pairs + job.row_tile * kTilePairs + quad_index());
  const float input_factor = 1 / product.input_scale;
  const auto activated = [&](float x) { return activate(product.activation, x); };
#pragma unroll
  for (int i = 0; i < kBlockTokens / 8; ++i) {
    const int first_token = job.token_block * kBlockTokens + 8 * i;
    const float2 results[2] = {finish_pair({sums[4 * i], sums[4 * i + 2]}, input_factor, factors),
                               finish_pair({sums[4 * i + 1], sums[4 * i + 3]}, input_factor, factors)};
    if constexpr (kEpilogue == Epilogue::kGate) {
      store_run(output, first_token, job.row_tile, activated(results[0].x) * results[0].y,
                activated(results[1].x) * results[1].y);
    } else if constexpr (kEpilogue == Epilogue::kActivate) {
      store_run(output, first_token, 2 * job.row_tile, activated(results[0].x), activated(results[1].x));
      store_run(output, first_token, 2 * job.row_tile + 1, activated(results[0].y), activated(results[1].y));
    } else {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const int token = first_token + 2 * place_in_quad() + j;
        if (token >= arguments.tokens) continue;
        float* at = output.rows + static_cast<size_t>(token) * output.stride +
                    output_of(kEpilogue, job.row_tile, quad_index(), 0);
        if constexpr (kEpilogue == Epilogue::kStore) {
          *reinterpret_cast<float2*>(at) = results[j];
        } else {  // each element gets one addition, so there is no order to vary, and no load to wait for
          asm volatile("red.global.add.v2.f32 [%0], {%1,%2};" : : "l"(at), "f"(results[j].x), "f"(results[j].y));
        }
      }
    }
  }
}

__device__ __forceinline__ void run_jobs(const Arguments& arguments, Shared& shared, int warp) {
  const PackedMatrix& matrix = arguments.product.matrix;
  uint32_t tile_index = 0;
  for_each_job(arguments, warp, [&](Job job) QUERN_INLINE {
    float sums[64] = {};
    visit_tile_format(uniform(matrix.part_of(job.row_tile).format),
                      [&]<class Block>(std::type_identity<Block>)
                          QUERN_INLINE { sum_row<Block>(arguments, shared, warp, tile_index, sums); });
    tile_index += matrix.column_tiles;
    if (job.is_spare) return;
    switch (arguments.product.epilogue) {
      case Epilogue::kStore:
        finish<Epilogue::kStore>(arguments, job, sums);
        break;
      case Epilogue::kAccumulate:
        finish<Epilogue::kAccumulate>(arguments, job, sums);
        break;
      case Epilogue::kActivate:
        finish<Epilogue::kActivate>(arguments, job, sums);
        break;
      case Epilogue::kGate:
        finish<Epilogue::kGate>(arguments, job, sums);
        break;
    }
  });
}

// The first warpgroup copies, and gives its registers to the others.
__global__ void __launch_bounds__((kMaxGroups + 1) * kGroupThreads, 1)
    multiply_tiles(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) std::byte memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.input_ring.initialize(arguments.warps);
    shared.weight_ring.initialize(arguments.warps, arguments.warps);
    cutlass::arch::fence_view_async_shared();
  }
  __syncthreads();
  if (const int warp = warp_index(); warp < kGroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<32>();
    if (threadIdx.x == 0) copy_inputs(arguments, shared);
    if (warp == 1 && lane_index() < arguments.warps) copy_weights(arguments, shared);
  } else {
    cutlass::arch::warpgroup_reg_alloc<112>();
    run_jobs(arguments, shared, warp - kGroupWarps);
  }
}

}  // namespace

void prepare_product_kernel(const Queue& queue) { allow_all_shared_memory(multiply_tiles, queue); }

void multiply(const Queue& queue, const Product& product, Operands input, int tokens, const ProductOutput& output) {
  Arguments arguments{product, input, output, tokens};
  arguments.token_blocks = divide_up(tokens, kBlockTokens);
  int warps = 0;
  for (const MatrixPart& part : product.matrix.parts) {
    arguments.slot_bytes = std::max(arguments.slot_bytes, part.tile_bytes);
    warps += warps_for(part);
  }
  const auto shared_bytes = [&](int groups) {
    return sizeof(Shared) + groups * kGroupWarps * kWeightSlots * arguments.slot_bytes;
  };
  const auto row_blocks = [&](int groups) { return divide_up(warps, groups * kGroupWarps); };

  // Fewer warpgroups make more jobs to share out, but hide less of each other's waiting. Sums are the same for any.
  constexpr float kJobTime[kMaxGroups + 1] = {0, 2.0F, 2.4F, 3.2F, 4.0F};
  const auto time = [&](int groups) {
    return kJobTime[groups] * divide_up(row_blocks(groups) * arguments.token_blocks, queue.multiprocessors());
  };
  int groups = 1;
  for (int more = 2; more <= kMaxGroups && shared_bytes(more) <= queue.shared_bytes(); ++more) {
    if (time(more) <= time(groups)) groups = more;
  }
  arguments.warps = groups * kGroupWarps;
  arguments.row_blocks = row_blocks(groups);
  const int blocks = std::min(arguments.row_blocks * arguments.token_blocks, queue.multiprocessors());
  multiply_tiles<<<blocks, (groups + 1) * kGroupThreads, shared_bytes(groups), queue.stream()>>>(arguments);
  check(cudaGetLastError(), "launching a matrix product");
}

}  // namespace quern::cuda
