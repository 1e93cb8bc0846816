// The kernels that take many tokens through an attention stage.
#pragma once

#include "backends/cuda/prefill/prefill.h"

namespace quern::cuda {

// Up to attention_rows() consecutive rows of one sequence's queries, numbered token * group + head in the group.
struct AttentionTask {
  int first_token, tokens;  // the sequence's, in the batch
  int first_row;
};
int attention_rows(const Queue& queue);

// Writes keys and values to the cache, and queries as [token][head][padded head size].
void prepare_heads(const Launch& launch, const Attention& attention, const Batch& batch, const float* input, int stride,
                   half* queries);
// Its results are rows, if the output has any, and otherwise operands.
void attend(const Launch& launch, const Attention& attention, const Batch& batch, std::span<const AttentionTask> tasks,
            const half* queries, const ProductOutput& output);

}  // namespace quern::cuda
