// A warp's product of one tile with up to eight tokens, whose inputs it holds in registers.
#pragma once

#include "backends/cuda/products/inputs.cuh"
#include "backends/cuda/tiles/reader.cuh"

namespace quern::cuda {

constexpr int kMmaTokens = 8;

// A column tile of some tokens.
template <int kTokens>
struct StagedTile {
  uint4 runs[8][kTokens][4];                         // for each place in a quad
  alignas(8) half means[kTokens][4][kTileQuarters];  // the same
  float unscale[kTokens];

  __device__ void store(const ScaledInputs& scaled, int token = 0) {
    if (lane_index() == 0) unscale[token] = scaled.unscale;
#pragma unroll
    for (int slab = 0; slab < 2; ++slab) {
      if (place_in_quad() == 0) means[token][lane_index() / 8][2 * slab + quad_index() % 2] = scaled.means[slab];
      reinterpret_cast<uint2*>(&runs[slab * 4 + lane_index() % 8 / 2][token][lane_index() / 8])[lane_index() % 2] =
          scaled.pairs[slab];
    }
  }
};

// In shared memory, each token has its own.
struct StagedInput : StagedTile<1> {
  uint4 padding;  // against bank conflicts
};

// In global memory, a warp's loads should take whole lines.
struct alignas(128) PooledInputs : StagedTile<kMmaTokens> {};

// The tokens' staged inputs as the second operand of mma.
class StagedOperand {
 public:
  StagedOperand() = default;

  template <class Staged>
  __device__ StagedOperand(const Staged* staged, int tokens) {
    constexpr uint32_t kTokens = std::extent_v<decltype(staged->unscale)>;
    const uint32_t own = min(quad_index(), tokens - 1);
#pragma unroll
    for (int i = 0; i < 8; ++i) runs_[i] = staged[own / kTokens].runs[i][own % kTokens][place_in_quad()];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t token = min(2 * place_in_quad() + i, tokens - 1);
      unscale_[i] = staged[token / kTokens].unscale[token % kTokens];
    }
    means_ = *reinterpret_cast<const uint2*>(staged[own / kTokens].means[own % kTokens][place_in_quad()]);
  }

  // Adds a tile to the lane's totals, for its pair of rows and tokens 2 * place_in_quad() and the next.
  template <class Block>
  __device__ __forceinline__ void multiply(Tile tile, float2 (&totals)[2]) const {
    float sums[4] = {};
    unrolled<kTileQuarters>([&](auto quarter) QUERN_INLINE {
      QuarterFragments weights;
      read_quarter<Block, quarter, CentredOffsets::kLeftOut>(tile, weights);
#pragma unroll
      for (int step = 0; step < kQuarterSteps; ++step) {
        const uint4& run = runs_[quarter * 2 + step / 2];
        mma(sums, weights[step], word_of(run, step % 2 * 2), word_of(run, step % 2 * 2 + 1));
      }
    });
    if constexpr (TileLayout<Block>::kIsCentred) {
      uint32_t offsets[4];
      read_centred_offsets<Block>(tile.bytes, offsets);
      mma(sums, offsets, means_.x, means_.y);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      totals[i] = {fmaf(sums[i], unscale_[i], totals[i].x), fmaf(sums[2 + i], unscale_[i], totals[i].y)};
    }
  }

 private:
  uint4 runs_[8];
  uint2 means_;
  float unscale_[2];
};

}  // namespace quern::cuda
