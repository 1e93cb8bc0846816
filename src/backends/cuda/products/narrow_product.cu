// A stand-alone product with a few tokens, in one kernel. Each thread block takes an equal run of row tiles, whose
// tiles lie side by side, and its warps take those in turn. They read them straight from L2, where they have prefetched
// them.
#include "backends/cuda/overlap.cuh"
#include "backends/cuda/products/caller.cuh"
#include "backends/cuda/products/staged_tile.cuh"

namespace quern::cuda {
namespace {

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kPrefetchBytes = 96 << 10;  // for each thread block
// The sums of this many tiles and tokens are kept, before they are added up along their rows.
constexpr int kMostSums = 896;

using TileSums = float2[kTilePairs];

// The codebooks follow, and then StagedInput[column tile][token].
struct Shared {
  TileSums sums[kMostSums];
};

struct Arguments : CallerProduct {
  int prefetch_tiles;  // a multiple of kWarps
};

class NarrowProduct {
 public:
  __device__ NarrowProduct(const Arguments& arguments, Shared& shared)
      : product_(arguments),
        part_(arguments.matrix.parts[0]),
        shared_(shared),
        codebooks_(reinterpret_cast<std::byte*>(&shared + 1)),
        staged_(reinterpret_cast<StagedInput*>(codebooks_ + arguments.matrix.codebooks.bytes)),
        column_tiles_(arguments.matrix.column_tiles),
        tokens_(arguments.block_tokens),
        warp_(warp_index()) {}

  __device__ __forceinline__ void run() const {
    const int row_tiles = product_.matrix.row_tiles;
    const int64_t all = int64_t{product_.blocks} * row_tiles, end = all * (blockIdx.x + 1) / gridDim.x;
    copy_codebooks(product_.matrix.codebooks, codebooks_);
    if (product_.ids.data != nullptr) await_previous_kernel();
    for (int64_t at = all * blockIdx.x / gridDim.x; at < end;) {
      const int block = static_cast<int>(at / row_tiles), first = static_cast<int>(at % row_tiles);
      const int count = static_cast<int>(min(end - at, int64_t{row_tiles - first}));
      multiply_rows(block, first, count);
      at += count;
    }
  }

 private:
  __device__ void stage_inputs(int block) const {
    constexpr int kAtOnce = 4;
    const int member = warp_ % tokens_, sharers = kWarps / tokens_;
    const CallerToken token(product_, block, member);
    if (warp_ >= sharers * tokens_ || !token.exists()) return;
    for (int first = warp_ / tokens_; first < column_tiles_; first += kAtOnce * sharers) {
      TileInputs values[kAtOnce];
#pragma unroll
      for (int i = 0; i < 2 * kAtOnce; ++i)
        values[i / 2][i % 2] = token.inputs(input_column(first + i / 2 * sharers, i % 2));
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int tile = first + i * sharers;
        if (tile < column_tiles_) staged_[tile * tokens_ + member].store(ScaledInputs(values[i]));
      }
    }
  }

  // `tiles` goes on for `room` tiles.
  __device__ void prefetch(const std::byte* tiles, int tile, int64_t room) const {
    if (tile < room && lane_index() == 0)
      prefetch_to_l2(tiles + static_cast<size_t>(tile) * part_.tile_bytes, part_.tile_bytes);
  }

  template <class Block>
  __device__ __forceinline__ void multiply_tiles(const std::byte* tiles, int count, int64_t room) const {
    const int step = kWarps % column_tiles_;
#pragma unroll 1
    for (int tile = warp_, column = warp_ % column_tiles_; tile < count; tile += kWarps) {
      prefetch(tiles, tile + product_.prefetch_tiles, room);
      float2 totals[2] = {};
      StagedOperand(staged_ + column * tokens_, tokens_)
          .multiply<Block>({tiles + tile * TileLayout<Block>::kBytes, codebooks_}, totals);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (const int token = 2 * place_in_quad() + i; token < tokens_)
          shared_.sums[tile * tokens_ + token][quad_index()] = totals[i];
      }
      column += column + step < column_tiles_ ? step : step - column_tiles_;
    }
  }

  __device__ void finish_rows(int block, int matrix, int first_row_tile, int row_tiles) const {
    for (int i = threadIdx.x; i < row_tiles * tokens_ * kTilePairs; i += kThreads) {
      const int pair = i % kTilePairs, member = i / kTilePairs % tokens_, row_tile = i / kTilePairs / tokens_;
      const CallerRows rows(product_, matrix, (first_row_tile + row_tile) * kTilePairs + pair);
      const CallerToken token(product_, block, member);
      float2 total{};
      for (int tile = row_tile * column_tiles_; tile < (row_tile + 1) * column_tiles_; ++tile) {
        total = plus(total, shared_.sums[tile * tokens_ + member][pair]);
      }
      if (token.exists()) rows.store(token.output(), total);
    }
  }

  __device__ __forceinline__ void multiply_rows(int block, int first_row_tile, int row_tiles) const {
    const int matrix = uniform(matrix_of(product_, block)), batch_rows = kMostSums / (column_tiles_ * tokens_);
    const std::byte* tiles = product_.matrix.tile(first_row_tile, 0, matrix);
    int64_t room = int64_t{row_tiles} * column_tiles_;
    for (int tile = warp_; tile < product_.prefetch_tiles; tile += kWarps) prefetch(tiles, tile, room);
    if (const int first = first_row_tile * kTilePairs; threadIdx.x < row_tiles) {
      prefetch_to_l2(product_.matrix.pairs +
                         (static_cast<size_t>(matrix) * product_.matrix.row_tiles + threadIdx.x) * kTilePairs + first,
                     kTilePairs * sizeof(float4));
    }
    await_previous_kernel();
    stage_inputs(block);
    for (int done = 0; done < row_tiles; done += batch_rows) {
      const int rows = min(batch_rows, row_tiles - done), count = rows * column_tiles_;
      __syncthreads();
      visit_tile_format(part_.format, [&]<class Block>(std::type_identity<Block>)
                                          QUERN_INLINE { multiply_tiles<Block>(tiles, count, room); });
      __syncthreads();
      finish_rows(block, matrix, first_row_tile + done, rows);
      tiles += count * part_.tile_bytes, room -= count;
    }
  }

  const Arguments& product_;
  const MatrixPart& part_;
  Shared& shared_;
  std::byte* const codebooks_;
  StagedInput* const staged_;
  const int column_tiles_, tokens_, warp_;
};

__global__ void __launch_bounds__(kThreads, 1) multiply_few(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) std::byte memory[];
  NarrowProduct(arguments, *reinterpret_cast<Shared*>(memory)).run();
}

size_t shared_bytes(const PackedMatrix& matrix, int tokens) {
  return sizeof(Shared) + matrix.codebooks.bytes + sizeof(StagedInput) * matrix.column_tiles * tokens;
}

}  // namespace

int most_narrow_tokens(const Launch& launch, const PackedMatrix& matrix) {
  int tokens = kMmaTokens;
  while (tokens > 0 && shared_bytes(matrix, tokens) > static_cast<size_t>(launch.shared_bytes())) --tokens;
  return tokens;
}

void multiply_narrow(const Launch& launch, const CallerProduct& product) {
  const Arguments arguments{product, round_up(kPrefetchBytes / product.matrix.parts[0].tile_bytes, kWarps)};
  const int64_t blocks =
      std::min<int64_t>(launch.multiprocessors(), int64_t{product.blocks} * product.matrix.row_tiles);
  launch_overlapped<multiply_few>(launch, blocks, kThreads, shared_bytes(product.matrix, product.block_tokens),
                                  arguments);
}

}  // namespace quern::cuda
