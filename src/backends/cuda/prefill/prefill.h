// The kernels that take many tokens through one stage each.
#pragma once

#include "backends/cuda/launch.h"
#include "backends/cuda/stage.h"

namespace quern::cuda {

// A product's input in f16, arranged so that wgmma can use a plain copy of it:
// [128 tokens][8 runs][8 tokens][run][token] of 16-byte runs, whose columns column_in_run() gives.
struct Operands {
  static constexpr int kBlockTokens = 128;
  static constexpr int kPieceRuns = 8;

  uint4* data;
  int column_tiles;

  [[nodiscard]] QUERN_PORTABLE uint4* run(int token, int index) const {
    const int piece = token / kBlockTokens * (column_tiles * kTileColumns / 8 / kPieceRuns) + index / kPieceRuns;
    return data + (static_cast<size_t>(piece) * kBlockTokens + token % kBlockTokens / 8 * 8) * kPieceRuns +
           index % kPieceRuns * 8 + token % 8;
  }
};

// Where a product's results go: rows of floats, or for hidden units the next product's operands.
struct ProductOutput {
  float* rows;
  int stride;
  Operands operands;
  float operand_scale;
};

// Rows of floats that are a product's input. Token i is row rows[i] / choices, and absent if that is negative. Without
// `rows`, it is row i.
struct InputRows {
  const float* values;
  int stride;
  const int* rows;
  int choices = 1;
};

// Applies the product's norm or gates.
void prepare_operands(const Launch& launch, const Product& product, InputRows input, int tokens, Operands output);
void multiply(const Launch& launch, const Product& product, Operands input, int tokens, const ProductOutput& output,
              const int* block_experts = nullptr);

}  // namespace quern::cuda
