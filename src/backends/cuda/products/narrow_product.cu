// A stand-alone product with a few tokens, in one kernel. Each thread block takes an equal run of row tiles, whose
// tiles lie side by side. Its warps take those in turn, and each copies its own through a ring in shared memory.
#include "backends/cuda/overlap.cuh"
#include "backends/cuda/products/caller.cuh"
#include "backends/cuda/products/staged_tile.cuh"
#include "backends/cuda/shared_ring.cuh"

namespace quern::cuda {
namespace {

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kMaxSlots = 4;
constexpr int kRingBytes = 96 << 10;  // enough to keep memory busy
// The sums of this many tiles and tokens are kept, before they are added up along their rows.
constexpr int kMostSums = 384;

using TileSums = float2[kTilePairs];

// The warps' slots follow, then the codebooks, and then StagedInput[column tile][token].
struct Shared {
  SharedRing<kMaxSlots> rings[kWarps];
  TileSums sums[kMostSums];
};
static_assert(sizeof(Shared) % 128 == 0);

struct Arguments : CallerProduct {
  int slots;
};

class NarrowProduct {
 public:
  __device__ NarrowProduct(const Arguments& arguments, Shared& shared)
      : product_(arguments),
        part_(arguments.matrix.parts[0]),
        shared_(shared),
        codebooks_(reinterpret_cast<std::byte*>(&shared + 1) + kWarps * arguments.slots * part_.tile_bytes),
        staged_(reinterpret_cast<StagedInput*>(codebooks_ + arguments.matrix.codebooks.bytes)),
        column_tiles_(arguments.matrix.column_tiles),
        tokens_(arguments.block_tokens),
        warp_(warp_index()) {}

  __device__ __forceinline__ void run() {
    if (lane_index() == 0) shared_.rings[warp_].initialize(1);
    fence_for_hardware();
    __syncwarp();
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
  __device__ void stage_inputs(const CallerToken& token) const {
    constexpr int kAtOnce = 4;
    const int member = warp_ % tokens_, sharers = kWarps / tokens_;
    if (warp_ >= sharers * tokens_ || !token.exists()) return;
    for (int first = warp_ / tokens_; first < column_tiles_; first += kAtOnce * sharers) {
      float4 values[2 * kAtOnce];
      token.read(values, [&](int i) { return input_column(first + i / 2 * sharers, i % 2); });
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int tile = first + i * sharers;
        if (tile < column_tiles_)
          staged_[tile * tokens_ + member].store(ScaledInputs({values[2 * i], values[2 * i + 1]}));
      }
    }
  }

  __device__ std::byte* slot(int index) const {
    return reinterpret_cast<std::byte*>(&shared_ + 1) + (index * kWarps + warp_) * part_.tile_bytes;
  }

  // Starts copying the warp's next tile, if it has one.
  __device__ void copy_next() {
    if (uncopied_ <= 0) return;
    start_copy({slot(copy_place_.slot), next_tile_, static_cast<uint32_t>(part_.tile_bytes)},
               shared_.rings[warp_].reserve(copy_place_), Reuse::kNone);
    __syncwarp();
    copy_place_.advance(product_.slots);
    next_tile_ += kWarps * part_.tile_bytes, uncopied_ -= kWarps;
  }

  // Takes a batch of `count` tiles, from the warp's `first` on.
  template <class Block>
  __device__ __forceinline__ void multiply_tiles(int first, int count) {
    const int step = kWarps % column_tiles_;
#pragma unroll 1
    for (int tile = first, column = first % column_tiles_; tile < count; tile += kWarps) {
      const std::byte* bytes = slot(shared_.rings[warp_].acquire(place_));
      float2 totals[2] = {};
      StagedOperand(staged_ + column * tokens_, tokens_).multiply<Block>({bytes, codebooks_}, totals);
      shared_.rings[warp_].release(place_);
      place_.advance(product_.slots);
      copy_next();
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

  __device__ __forceinline__ void multiply_rows(int block, int first_row_tile, int row_tiles) {
    const int matrix = uniform(matrix_of(product_, block)), batch_rows = kMostSums / (column_tiles_ * tokens_);
    next_tile_ = product_.matrix.tile(first_row_tile, warp_, matrix);
    uncopied_ = int64_t{row_tiles} * column_tiles_ - warp_;
    for (int i = 0; i < product_.slots; ++i) copy_next();
    if (threadIdx.x < row_tiles)
      prefetch_to_l2(product_.matrix.pair((first_row_tile + threadIdx.x) * kTilePairs, matrix),
                     kTilePairs * sizeof(float4));
    const CallerToken token(product_, block, warp_ % tokens_);
    await_previous_kernel();
    stage_inputs(token);
    for (int done = 0, first = warp_; done < row_tiles; done += batch_rows) {
      const int rows = min(batch_rows, row_tiles - done), count = rows * column_tiles_;
      __syncthreads();
      visit_tile_format(part_.format, [&]<class Block>(std::type_identity<Block>)
                                          QUERN_INLINE { multiply_tiles<Block>(first, count); });
      __syncthreads();
      finish_rows(block, matrix, first_row_tile + done, rows);
      first = (first - count) & (kWarps - 1);
    }
  }

  const Arguments& product_;
  const MatrixPart& part_;
  Shared& shared_;
  std::byte* const codebooks_;
  StagedInput* const staged_;
  const int column_tiles_, tokens_, warp_;
  RingPlace place_, copy_place_;
  const std::byte* next_tile_ = nullptr;
  int64_t uncopied_ = 0;  // tiles from that one to the end of the run
};

__global__ void __launch_bounds__(kThreads, 1) multiply_few(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) std::byte memory[];
  NarrowProduct(arguments, *reinterpret_cast<Shared*>(memory)).run();
}

size_t shared_bytes(const PackedMatrix& matrix, int tokens, int slots) {
  return sizeof(Shared) + kWarps * slots * matrix.parts[0].tile_bytes + matrix.codebooks.bytes +
         sizeof(StagedInput) * matrix.column_tiles * tokens;
}

}  // namespace

int most_narrow_tokens(const Launch& launch, const PackedMatrix& matrix) {
  int tokens = kMmaTokens;
  while (tokens > 0 && shared_bytes(matrix, tokens, 1) > static_cast<size_t>(launch.shared_bytes())) --tokens;
  return tokens;
}

void multiply_narrow(const Launch& launch, const CallerProduct& product) {
  Arguments arguments{product, std::min(kMaxSlots, divide_up(kRingBytes, kWarps * product.matrix.parts[0].tile_bytes))};
  while (shared_bytes(product.matrix, product.block_tokens, arguments.slots) >
         static_cast<size_t>(launch.shared_bytes()))
    --arguments.slots;
  const int64_t blocks =
      std::min<int64_t>(launch.multiprocessors(), int64_t{product.blocks} * product.matrix.row_tiles);
  launch_overlapped<multiply_few>(launch, blocks, kThreads,
                                  shared_bytes(product.matrix, product.block_tokens, arguments.slots), arguments);
}

}  // namespace quern::cuda
