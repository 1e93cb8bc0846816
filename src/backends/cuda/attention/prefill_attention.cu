// A stage's causal attention for many tokens, whose results are the next product's operands.
#include "backends/cuda/attention/prefill_attention.h"

#include "backends/cuda/attention/heads.cuh"
#include "backends/cuda/attention/tiled_attention.cuh"

namespace quern::cuda {
namespace {

template <int kHeadSize>
struct PrefillJob {
  static_assert(Tiling<CacheLayout<kHeadSize>>::kRows == kAttentionRows);

  const Attention& attention;
  const half* queries;
  Operands output;
  AttentionTask task;
  const int32_t* pages;
  int start, kv_head, group;

  __device__ ScoreRules rules() const { return rules_of(attention); }

  // The last token stands in for rows past the end.
  __device__ QueryRow row(int index) const {
    const int token = min((task.first_row + index) / group, task.tokens - 1);
    return rules().row(0, task.first_token + token, kv_head * group + (task.first_row + index) % group, start + token,
                       INT_MAX);
  }

  __device__ const std::byte* keys(int page) const {
    return CacheLayout<kHeadSize>::keys(attention.cache, attention.kv_heads, pages[page], kv_head);
  }

  __device__ void load_queries(const int (&indexes)[2], typename Tiling<CacheLayout<kHeadSize>>::Queries& runs) const {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const QueryRow at = row(indexes[which]);
      const half* query = queries + (static_cast<size_t>(at.token) * attention.heads + at.head) * kHeadSize;
#pragma unroll
      for (int i = 0; i < kHeadSize / 32; ++i)
        runs[which][i] = __ldg(reinterpret_cast<const uint4*>(query) + 4 * i + place_in_quad());
    }
  }

  __device__ __forceinline__ void finish(int index, const RowSums<kHeadSize>& sums) const {
    if (task.first_row + index >= task.tokens * group) return;
    const QueryRow at = row(index);
    const float factor = rules().normalizer(at.head, sums.highest, sums.weight);
    const auto pair = [&](int i) QUERN_INLINE { return as_bits(__float22half2_rn(sums.pair(i, factor))); };
    const auto address = [&](int i) {  // the inverse of column_in_run()
      const int column_pair = at.head * attention.head_size / 2 + 4 * i + place_in_quad();
      return reinterpret_cast<uint32_t*>(output.run(at.token, column_pair / 64 * 16 + column_pair % 16)) +
             column_pair % 64 / 16;
    };
    if (attention.head_size == kHeadSize) {  // then pairs i, i + 4 and so on are neighbours in a run
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (kHeadSize == 128) {
          *reinterpret_cast<uint4*>(address(i)) = {pair(i), pair(i + 4), pair(i + 8), pair(i + 12)};
        } else {
          *reinterpret_cast<uint2*>(address(i)) = {pair(i), pair(i + 4)};
        }
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kHeadSize / 8; ++i) {
      if (8 * i + 2 * place_in_quad() < attention.head_size) *address(i) = pair(i);
    }
  }
};

template <int kHeadSize>
__global__ void __launch_bounds__(Tiling<CacheLayout<kHeadSize>>::kThreads, 1)
    attend_pages(const __grid_constant__ Attention attention, const Batch batch, const AttentionTask* tasks,
                 const half* queries, Operands output) {
  extern __shared__ __align__(128) std::byte memory[];
  const AttentionTask task = tasks[blockIdx.x / attention.kv_heads];
  const TokenSlot first = batch.slots[task.first_token];
  const PrefillJob<kHeadSize> job{.attention = attention,
                                  .queries = queries,
                                  .output = output,
                                  .task = task,
                                  .pages = batch.pages + first.first_page,
                                  .start = first.position,
                                  .kv_head = static_cast<int>(blockIdx.x % attention.kv_heads),
                                  .group = attention.heads / attention.kv_heads};
  TiledAttention<CacheLayout<kHeadSize>, false, PrefillJob<kHeadSize>>(job, memory).run();
}

}  // namespace

void prepare_attention_kernel(const Queue& queue) {
  allow_all_shared_memory(attend_pages<64>, queue);
  allow_all_shared_memory(attend_pages<128>, queue);
}

void attend(const Queue& queue, const Attention& attention, const Batch& batch, std::span<const AttentionTask> tasks,
            const half* queries, Operands output) {
  visit_head_size(attention.padded_head_size, [&](auto size) {
    using Tiles = Tiling<CacheLayout<size>>;
    attend_pages<size>
        <<<tasks.size() * attention.kv_heads, Tiles::kThreads, sizeof(typename Tiles::Shared), queue.stream()>>>(
            attention, batch, tasks.data(), queries, output);
  });
  check(cudaGetLastError(), "launching attention");
}

}  // namespace quern::cuda
