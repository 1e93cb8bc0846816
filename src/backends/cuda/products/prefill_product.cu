// A product over many tokens. Weights are decoded into registers, as wgmma's first operand. Each warp has its own row
// of tiles, and the block shares 128 tokens of input. Blocks are persistent, and copies run ahead across jobs.
#include "backends/cuda/products/prefill_product.h"

#include <algorithm>

#include "backends/cuda/overlap.cuh"
#include "backends/cuda/products/caller.cuh"
#include "backends/cuda/products/warp_rows.cuh"
#include "backends/cuda/shared_ring.cuh"
#include "backends/cuda/tiles/reader.cuh"

namespace quern::cuda {
namespace {

constexpr int kBlockTokens = Operands::kBlockTokens;
constexpr int kPieceBytes = kBlockTokens * Operands::kPieceRuns * sizeof(uint4);  // the input for a quarter tile
constexpr int kMaxInputSlots = 5;
constexpr int kMaxWeightSlots = 2;
// Without setmaxnreg, a fourth would leave the others too few registers.
constexpr int most_groups(bool is_hopper) { return is_hopper ? kMaxGroups : kMaxGroups - 1; }
// Jobs that run together cover this many blocks of tokens, so that their inputs stay in L2.
constexpr int kBandBlocks = 8;

// The input slots follow, then each warp's weight slots, and then the codebooks.
struct alignas(128) Shared {
  SharedRing<kMaxInputSlots> input_ring;
  SharedRing<kMaxWeightSlots> weight_ring;
};

struct Arguments {
  Product product;
  Operands input;
  ProductOutput output;
  int tokens;
  BlockMatrices matrices;
  // For a stand-alone call, in place of the output and all of the product but its matrix.
  const TokenOutput* token_outputs;
  CallerProduct caller;
  int warps;  // that multiply
  int row_blocks, token_blocks;
  int input_slots, weight_slots;
  int slot_bytes;     // the largest tile, or half of it
  bool takes_halves;  // F16 tiles are so large that whole ones would leave room for few warps
};

struct Job : WarpRow {
  int token_block, matrix;
};

// Calls run(job) for each of the block's jobs.
template <class Run>
__device__ __forceinline__ void for_each_job(const Arguments& arguments, int warp, Run run) {
  const int band_jobs = kBandBlocks * arguments.row_blocks;
  for (int index = blockIdx.x; index < arguments.row_blocks * arguments.token_blocks; index += gridDim.x) {
    const int first_block = index / band_jobs * kBandBlocks, within = index % band_jobs;
    const int blocks = min(kBandBlocks, arguments.token_blocks - first_block);
    const int block = first_block + within % blocks, matrix = arguments.matrices[block];
    if (matrix >= 0)
      run(Job{row_of_warp(arguments.product.matrix, within / blocks * arguments.warps + warp), block, matrix});
  }
}

__device__ std::byte* input_slot(Shared& shared, uint32_t slot) {
  return reinterpret_cast<std::byte*>(&shared + 1) + slot * kPieceBytes;
}

__device__ std::byte* weight_slot(const Arguments& arguments, Shared& shared, int warp, uint32_t slot) {
  return input_slot(shared, arguments.input_slots) + (warp * arguments.weight_slots + slot) * arguments.slot_bytes;
}

__device__ void copy_inputs(const Arguments& arguments, Shared& shared) {
  RingPlace place;
  for_each_job(arguments, 0, [&](Job job) {
    const auto* from = reinterpret_cast<const std::byte*>(arguments.input.run(job.token_block * kBlockTokens, 0));
#pragma unroll 1
    for (int i = 0; i < arguments.input.column_tiles * kTileQuarters; ++i, from += kPieceBytes) {
      start_copy({input_slot(shared, place.slot), from, kPieceBytes}, shared.input_ring.reserve(place));
      place.advance(arguments.input_slots);
    }
  });
}

__device__ void copy_weights(const Arguments& arguments, Shared& shared, ServedWarps served) {
  const PackedMatrix& matrix = arguments.product.matrix;
  RingPlace place;
  for_each_job(arguments, served.own, [&](Job job) {
    const std::byte* from = matrix.tile(job.row_tile, 0, job.matrix);
    const uint32_t bytes = min(matrix.part_of(job.row_tile).tile_bytes, arguments.slot_bytes);
#pragma unroll 1
    for (int i = 0; i < matrix.column_tiles * (arguments.takes_halves ? 2 : 1); ++i, from += bytes) {
      start_copies(served.count, {weight_slot(arguments, shared, served.own, place.slot), from, bytes},
                   shared.weight_ring.reserve(place));
      place.advance(arguments.weight_slots);
    }
  });
}

struct Places {
  RingPlace input, weights;
};

template <class Block>
__device__ __forceinline__ void sum_row(const Arguments& arguments, Shared& shared, int warp, Places& places,
                                        const std::byte* codebook, float (&sums)[64]) {
  using Input = SharedOperand<kBlockBytes, Operands::kPieceRuns * kBlockBytes>;
  const auto acquire_weights = [&]() QUERN_INLINE {
    return weight_slot(arguments, shared, warp, shared.weight_ring.acquire(places.weights));
  };
  const auto release_weights = [&]() QUERN_INLINE {
    shared.weight_ring.release(places.weights);
    places.weights.advance(arguments.weight_slots);
  };
#pragma unroll 1
  for (int left = arguments.input.column_tiles; left > 0; --left) {
    Tile tile{acquire_weights(), codebook};
    unrolled<kTileQuarters>([&](auto quarter) QUERN_INLINE {
      if (std::is_same_v<Block, F16> && quarter == kTileQuarters / 2 && arguments.takes_halves) {
        release_weights();
        tile.bytes = acquire_weights() - TileLayout<F16>::kBytes / 2;
      }
      QuarterFragments fragments;
      read_quarter<Block, quarter>(tile, fragments);
      pin(fragments);
      const Input input(input_slot(shared, shared.input_ring.acquire(places.input)));
      multiply_and_wait(sums, [&]() QUERN_INLINE {
#pragma unroll
        for (int step = 0; step < kQuarterSteps; ++step) group_mma<Major::K>(sums, fragments[step], input, step);
      });
      shared.input_ring.release(places.input);
      places.input.advance(arguments.input_slots);
    });
    release_weights();
  }
}

// The warp's 8 x 8 block of results, transposed: each quad then has a token's run.
__device__ void store_run(const ProductOutput& output, uint4* run, float first, float second) {
  uint32_t transposed;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
               : "=r"(transposed)
               : "r"(round_pair(first * output.operand_scale, second * output.operand_scale)));
  reinterpret_cast<uint32_t*>(run + quad_index())[place_in_quad()] = transposed;
}

template <Epilogue kEpilogue>
__device__ __forceinline__ void finish(const Arguments& arguments, Job job, const float (&sums)[64]) {
  const Product& product = arguments.product;
  const ProductOutput& output = arguments.output;
  const float4 factors = __ldg(product.matrix.pair(job.row_tile * kTilePairs + quad_index(), job.matrix));
  const float input_factor = 1 / product.input_scale;
  const auto activated = [&](float x) { return activate(product.activation, x); };
  uint4* const runs = output.operands.run(job.token_block * kBlockTokens,
                                          kEpilogue == Epilogue::kGate ? job.row_tile : 2 * job.row_tile);
#pragma unroll
  for (int i = 0; i < kBlockTokens / 8; ++i) {
    uint4* const run = runs + i * 8 * Operands::kPieceRuns;
    const int first_token = job.token_block * kBlockTokens + 8 * i;
    const float2 results[2] = {finish_pair({sums[4 * i], sums[4 * i + 2]}, input_factor, factors),
                               finish_pair({sums[4 * i + 1], sums[4 * i + 3]}, input_factor, factors)};
    if constexpr (kEpilogue == Epilogue::kGate) {
      store_run(output, run, activated(results[0].x) * results[0].y, activated(results[1].x) * results[1].y);
    } else if constexpr (kEpilogue == Epilogue::kActivate) {
      store_run(output, run, activated(results[0].x), activated(results[1].x));
      store_run(output, run + 8, activated(results[0].y), activated(results[1].y));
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
          add_without_waiting(reinterpret_cast<float2*>(at), results[j]);
        }
      }
    }
  }
}

__device__ __forceinline__ void finish_callers(const Arguments& arguments, Job job, const float (&sums)[64]) {
  const CallerRows rows(arguments.caller, job.matrix, job.row_tile * kTilePairs + quad_index());
  const TokenOutput* outputs = arguments.token_outputs + job.token_block * kBlockTokens + 2 * place_in_quad();
  const auto store_all = [&](auto store) QUERN_INLINE {
#pragma unroll
    for (int first = 0; first < kBlockTokens / 4; first += 4) {
      TokenOutput tokens[4];  // loaded together, since a load can't pass a store
#pragma unroll
      for (int i = 0; i < 4; ++i) tokens[i] = outputs[(first + i) / 2 * 8 + i % 2];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int at = (first + i) / 2 * 4 + i % 2;
        if (tokens[i].exists) store(tokens[i].offset, float2{sums[at], sums[at + 2]}, tokens[i].unscale);
      }
    }
  };
  if (rows.are_neighbours()) {
    store_all([&](auto... token) { rows.store_neighbours(token...); });
  } else {
    store_all([&](auto... token) { rows.store_apart(token...); });
  }
}

__device__ __forceinline__ void run_jobs(const Arguments& arguments, Shared& shared, int warp) {
  const PackedMatrix& matrix = arguments.product.matrix;
  Places places;
  for_each_job(arguments, warp, [&](Job job) QUERN_INLINE {
    float sums[64] = {};
    const MatrixPart& part = matrix.part_of(job.row_tile);
    const std::byte* codebook = weight_slot(arguments, shared, arguments.warps, 0) + part.codebook_at;
    visit_tile_format(uniform(part.format), [&]<class Block>(std::type_identity<Block>) QUERN_INLINE {
      sum_row<Block>(arguments, shared, warp, places, codebook, sums);
    });
    if (job.is_spare) return;
    if (arguments.token_outputs != nullptr) return finish_callers(arguments, job, sums);
    switch (arguments.product.epilogue) {
      case Epilogue::kStore:
      case Epilogue::kGateLater:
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
__global__ void __launch_bounds__((most_groups(kIsHopper) + 1) * kGroupThreads, 1)
    multiply_tiles(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) std::byte memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.input_ring.initialize(arguments.warps);
    shared.weight_ring.initialize(arguments.warps, kWeightCopiers);
    fence_for_hardware();
  }
  copy_codebooks(arguments.product.matrix.codebooks, weight_slot(arguments, shared, arguments.warps, 0));
  __syncthreads();
  const int warp = warp_index();
  if (warp == 0 || warp >= kGroupWarps || arguments.matrices.table != nullptr) await_previous_kernel();
  if (warp < kGroupWarps) {
    give_up_registers<32>();
    warp == 0 ? copy_inputs(arguments, shared) : copy_weights(arguments, shared, {warp - 1, arguments.warps});
    finish_copies();
  } else {
    take_registers<112>();
    run_jobs(arguments, shared, warp - kGroupWarps);
  }
}

void launch_product(const Launch& launch, Arguments& arguments) {
  const PackedMatrix& matrix = arguments.product.matrix;
  arguments.token_blocks = divide_up(arguments.tokens, kBlockTokens);
  arguments.takes_halves = std::ranges::all_of(matrix.parts, [](const MatrixPart& part) {
    return part.tiles == nullptr || part.format == place_of<F16>(AllFormats{});
  });
  arguments.slot_bytes = matrix.largest_tile_bytes() / (arguments.takes_halves ? 2 : 1);
  const auto shared_bytes = [&](int groups) {
    return static_cast<int>(sizeof(Shared)) + arguments.input_slots * kPieceBytes +
           groups * kGroupWarps * arguments.weight_slots * arguments.slot_bytes + matrix.codebooks.bytes;
  };
  const auto fits = [&](int groups) { return shared_bytes(groups) <= launch.shared_bytes(); };
  arguments.input_slots = launch.is_hopper() ? kMaxInputSlots : 2;
  for (arguments.weight_slots = kMaxWeightSlots; !fits(1) && arguments.weight_slots > 1;) --arguments.weight_slots;
  const auto row_blocks = [&](int groups) { return row_blocks_of(matrix, groups); };

  // Fewer warpgroups make more jobs to share out, but hide less of each other's waiting. Sums are the same for any.
  constexpr float kJobTime[kMaxGroups + 1] = {0, 2.0F, 2.4F, 3.2F, 4.0F};
  const auto time = [&](int groups) {
    return kJobTime[groups] * divide_up(row_blocks(groups) * arguments.token_blocks, launch.multiprocessors());
  };
  int groups = 1;
  for (int more = 2; more <= most_groups(launch.is_hopper()) && fits(more); ++more) {
    if (time(more) <= time(groups)) groups = more;
  }
  arguments.input_slots =
      std::min(kMaxInputSlots, arguments.input_slots + (launch.shared_bytes() - shared_bytes(groups)) / kPieceBytes);
  arguments.warps = groups * kGroupWarps;
  arguments.row_blocks = row_blocks(groups);
  const int blocks = std::min(arguments.row_blocks * arguments.token_blocks, launch.multiprocessors());
  launch_overlapped<multiply_tiles>(launch, blocks, (groups + 1) * kGroupThreads, shared_bytes(groups), arguments);
}

}  // namespace

void multiply(const Launch& launch, const Product& product, Operands input, int tokens, const ProductOutput& output,
              const int* block_experts) {
  Arguments arguments{product, input, output, tokens, {block_experts, tokens}};
  launch_product(launch, arguments);
}

void multiply(const Launch& launch, const CallerProduct& product, Operands input, const TokenOutput* outputs) {
  Arguments arguments{{product.matrix},       input,   {},     static_cast<int>(product.slots()),
                      product.block_matrices, outputs, product};
  launch_product(launch, arguments);
}

}  // namespace quern::cuda
