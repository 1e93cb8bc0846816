// A product with some tens of tokens. It reads the weights once, and gives the bits that the decode kernel would.
#pragma once

#include "backends/cuda/launch.h"
#include "backends/cuda/stage.h"

namespace quern::cuda {

constexpr int kMaxWideTokens = 128;  // in a block of tokens

// The portable form has no room for the inputs of more.
constexpr int most_wide_tokens(bool is_hopper) { return is_hopper ? kMaxWideTokens : 32; }

// A column tile of eight tokens, as wgmma reads it.
struct alignas(128) WideInputs {
  static constexpr int kTokens = 8;
  static constexpr int kRuns = kTileColumns / 8;

  uint4 runs[kRuns + 2][kTokens];  // column_in_run() gives their columns; the last two have the means
  float unscale[kTokens];
};

struct WideProduct {
  PackedMatrix matrix;
  int blocks, block_tokens;  // a multiple of WideInputs::kTokens
  int splits;                // of the columns, as in Product
  // Column tile c adds to partial sum c % partials. A stand-alone product needs only one for each split.
  int partials;
  BlockMatrices block_matrices;
  WideInputs* inputs;  // [block][column tile][block_tokens / 8]
  float2* sums;        // [block][block_tokens][split][pair of rows]

  [[nodiscard]] QUERN_PORTABLE int pairs() const { return matrix.row_tiles * kTilePairs; }
  [[nodiscard]] size_t input_count() const {
    return static_cast<size_t>(blocks) * matrix.column_tiles * (block_tokens / WideInputs::kTokens);
  }
  [[nodiscard]] size_t sum_count() const { return static_cast<size_t>(blocks) * block_tokens * splits * pairs(); }
};

// The tokens in each of the fewest equal blocks that hold `tokens`.
inline int wide_block_tokens(int tokens, bool is_hopper) {
  return round_up(divide_up(tokens, divide_up(tokens, most_wide_tokens(is_hopper))), WideInputs::kTokens);
}

constexpr int kMaxWideExpertTokens = kMaxWideTokens / 2;

// The same for experts. A block of twice the mean holds most experts' tokens.
inline int wide_expert_tokens(int choices, int experts, bool is_hopper) {
  return wide_block_tokens(
      std::min({2 * divide_up(choices, experts), kMaxWideExpertTokens, most_wide_tokens(is_hopper)}), is_hopper);
}

// The power of two, up to kMaxSplits, that keeps the multiprocessors busiest.
int quickest_splits(const PackedMatrix& matrix, int blocks, int multiprocessors);

// From the inputs to the sums.
void multiply(const Launch& launch, const WideProduct& product);

}  // namespace quern::cuda
