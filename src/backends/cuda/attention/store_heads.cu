// The way into the KV cache.
#include "backends/cuda/attention/heads.cuh"
#include "backends/cuda/attention/prefill_attention.h"
#include "backends/cuda/overlap.cuh"

namespace quern::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;

// A block takes some of a token's heads.
template <class Layout>
__global__ void __launch_bounds__(kThreads)
    prepare_token_heads(const __grid_constant__ Attention attention, const Batch batch, const float* input, int stride,
                        half* queries) {
  const int token = blockIdx.x;
  const TokenSlot slot = batch.slots[token];
  const int page = batch.pages[slot.first_page + slot.position / kPageTokens], row = slot.position % kPageTokens;
  await_previous_kernel();
  for (int index = blockIdx.y * kWarps + warp_index(); index < attention.heads + 2 * attention.kv_heads;
       index += gridDim.y * kWarps) {
    const int kv_index = index - attention.heads;
    const HeadKind kind = kv_index < 0 ? HeadKind::kQuery : kv_index % 2 == 0 ? HeadKind::kKey : HeadKind::kValue;
    Head<Layout> head(attention, batch, token, kind, kv_index < 0 ? index : kv_index / 2);
    head.load([&](int column) { return input[static_cast<size_t>(token) * stride + column]; });
    head.normalize_and_rotate();
    if (kind == HeadKind::kQuery) {
      head.store(queries + (static_cast<size_t>(token) * attention.heads + index) * Layout::kHeadSize);
      continue;
    }
    std::byte* const matrix =
        Layout::keys(attention.cache, attention.kv_heads, page, kv_index / 2) + Layout::offset_of(kind);
    head.store(matrix, row);
    if (kind != HeadKind::kValue || !slot.is_last) continue;
    // Attention multiplies the rest of the page by zero, which wouldn't cancel a NaN that its last user left.
    head.load([](int) { return 0.F; });
    for (int unused = row + 1; unused < kPageTokens; ++unused) head.store(matrix, unused);
  }
}

}  // namespace

void prepare_heads(const Launch& launch, const Attention& attention, const Batch& batch, const float* input, int stride,
                   half* queries) {
  constexpr int kResidentBlocks = 8;
  const int shares = std::min(divide_up(kResidentBlocks * launch.multiprocessors(), batch.tokens),
                              divide_up(attention.heads + 2 * attention.kv_heads, kWarps));
  visit_stage_layout(attention, [&]<class Layout>(Layout) {
    launch_overlapped<prepare_token_heads<Layout>>(launch, dim3(batch.tokens, shares), kThreads, 0, attention, batch,
                                                   input, stride, queries);
  });
}

}  // namespace quern::cuda
