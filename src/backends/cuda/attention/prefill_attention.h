// The kernels that take many tokens through an attention stage.
#pragma once

#include "backends/cuda/prefill/prefill.h"

namespace quern::cuda {

// Up to kAttentionRows consecutive rows of one sequence's queries, numbered token * group + head in the group.
struct AttentionTask {
  int first_token, tokens;  // the sequence's, in the batch
  int first_row;
};
constexpr int kAttentionRows = 192;

void prepare_attention_kernel(const Queue& queue);

// Writes keys and values to the cache, and queries as [token][head][padded head size].
void prepare_heads(const Queue& queue, const Attention& attention, const Batch& batch, const float* input, int stride,
                   half* queries);
void attend(const Queue& queue, const Attention& attention, const Batch& batch, std::span<const AttentionTask> tasks,
            const half* queries, Operands output);

}  // namespace quern::cuda
