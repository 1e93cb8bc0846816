// A stand-alone product as its kernels see it. Its tokens are dealt into blocks, each of which uses one matrix.
#pragma once

#include "backends/cuda/launch.h"
#include "backends/cuda/stage.h"

namespace quern::cuda {

struct CallerProduct {
  PackedMatrix matrix;
  int rows, columns;
  int inner_matrices, matrices;  // in the stack's second dimension, and in all
  ConstTensor x, bias;           // the bias may have no data
  Tensor out;
  bool accumulate;
  bool has_aligned_input, has_aligned_output;  // for runs of four and of two

  int blocks, block_tokens;

  BlockMatrices block_matrices;

  // Without ids, each matrix has a run of blocks, for all tokens of the batch entries that share it.
  int outer_shares, inner_shares;

  // With ids, a block is one choice (experts/sort.h), unless they have been sorted.
  ConstTensor ids;
  const int* block_members;  // [block][block_tokens]

  [[nodiscard]] QUERN_PORTABLE int64_t slots() const { return int64_t{blocks} * block_tokens; }
};

// Each of these does the whole product, with blocks of a few tokens, of up to kMaxWideTokens and of
// Operands::kBlockTokens.
void multiply_narrow(const Launch& launch, const CallerProduct& product);
void multiply_wide(const Launch& launch, const CallerProduct& product);
void multiply_many(const Launch& launch, const CallerProduct& product);

// The most tokens in a block of multiply_narrow(), which may be 0.
int most_narrow_tokens(const Launch& launch, const PackedMatrix& matrix);

}  // namespace quern::cuda
