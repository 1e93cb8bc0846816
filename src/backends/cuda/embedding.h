#pragma once

#include "backends/cuda/launch.h"
#include "backends/cuda/stage.h"

namespace quern::cuda {

struct Embeddings {
  PackedMatrix tokens, positions;  // `positions` has no tiles if there is no such table
  const double* frequencies;       // one for each of a token's rotations

  // Of a token's state, each of which a warp fills.
  [[nodiscard]] QUERN_PORTABLE int pieces() const { return tokens.column_tiles + 1; }
};

// Fills the batch's residual stream and rotations.
void embed(const Launch& launch, const Embeddings& embeddings, const Batch& batch);

}  // namespace quern::cuda
