// A stage's causal attention for many tokens.
#include "backends/cuda/attention/prefill_attention.h"

#include "backends/cuda/attention/heads.cuh"
#include "backends/cuda/attention/tiled_attention.cuh"
#include "backends/cuda/overlap.cuh"

namespace quern::cuda {
namespace {

template <class Layout>
struct PrefillJob {
  static constexpr int kHeadSize = Layout::kHeadSize;
  static_assert(Tiling<Layout>::kRows == Tiling<CacheLayout<kMaxHeadSize>>::kRows);

  const Attention& attention;
  const half* queries;
  const ProductOutput& output;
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
    return Layout::keys(attention.cache, attention.kv_heads, pages[page], kv_head);
  }

  __device__ void load_queries(const int (&indexes)[2], typename Tiling<Layout>::Queries& runs) const {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const QueryRow at = row(indexes[which]);
      const half* query = queries + (static_cast<size_t>(at.token) * attention.heads + at.head) * kHeadSize;
#pragma unroll
      for (int i = 0; i < kHeadSize / 32; ++i)
        runs[which][i] = reinterpret_cast<const uint4*>(query)[4 * i + place_in_quad()];
    }
  }

  __device__ __forceinline__ void finish(int index, const RowSums<kHeadSize>& sums) const {
    if (task.first_row + index >= task.tokens * group) return;
    const QueryRow at = row(index);
    const float factor = rules().normalizer(at.head, sums.highest, sums.weight);
    if (output.rows != nullptr) {
      float* head = output.rows + static_cast<size_t>(at.token) * output.stride + at.head * attention.head_size;
#pragma unroll
      for (int i = 0; i < kHeadSize / 8; ++i) {
        if (const int element = 8 * i + 2 * place_in_quad(); element < attention.head_size)
          *reinterpret_cast<float2*>(head + element) = sums.pair(i, factor);
      }
      return;
    }
    const auto pair = [&](int i) QUERN_INLINE { return as_bits(__float22half2_rn(sums.pair(i, factor))); };
    const auto address = [&](int i) {  // the inverse of column_in_run()
      const int column_pair = at.head * attention.head_size / 2 + 4 * i + place_in_quad();
      return reinterpret_cast<uint32_t*>(output.operands.run(at.token, column_pair / 64 * 16 + column_pair % 16)) +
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

template <class Layout>
__global__ void __launch_bounds__(Tiling<Layout>::kThreads, 1)
    attend_pages(const __grid_constant__ Attention attention, const Batch batch, const AttentionTask* tasks,
                 const half* queries, const __grid_constant__ ProductOutput output) {
  extern __shared__ __align__(128) std::byte memory[];
  const AttentionTask task = tasks[blockIdx.x / attention.kv_heads];
  const TokenSlot first = batch.slots[task.first_token];
  const PrefillJob<Layout> job{.attention = attention,
                               .queries = queries,
                               .output = output,
                               .task = task,
                               .pages = batch.pages + first.first_page,
                               .start = first.position,
                               .kv_head = static_cast<int>(blockIdx.x % attention.kv_heads),
                               .group = attention.heads / attention.kv_heads};
  await_previous_kernel();
  TiledAttention<Layout, false, PrefillJob<Layout>>(job, memory).run();
}

}  // namespace

int attention_rows(const Queue& queue) { return TiledBlock::of<CacheLayout<kMaxHeadSize>>(queue.is_hopper()).rows; }

void attend(const Launch& launch, const Attention& attention, const Batch& batch, std::span<const AttentionTask> tasks,
            const half* queries, const ProductOutput& output) {
  visit_stage_layout(attention, [&]<class Layout>(Layout) {
    const TiledBlock block = TiledBlock::of<Layout>(launch.is_hopper());
    launch_overlapped<attend_pages<Layout>>(launch, tasks.size() * attention.kv_heads, block.threads,
                                            block.shared_bytes, attention, batch, tasks.data(), queries, output);
  });
}

}  // namespace quern::cuda
