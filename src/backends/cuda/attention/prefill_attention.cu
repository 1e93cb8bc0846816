// Causal attention for many queries, with an online softmax. A block takes the query heads of one KV head together,
// so that each page of the cache is read once for all of them.
#include "backends/cuda/attention/prefill_attention.h"

#include "backends/cuda/attention/heads.cuh"
#include "backends/cuda/shared_ring.cuh"
#include "backends/cuda/warpgroup.cuh"

namespace quern::cuda {
namespace {

constexpr int kGroups = kAttentionRows / kGroupRows;
// A step covers two pages. Its keys are one piece of the ring, and its values the next.
constexpr int kStepPages = 2;
constexpr int kStepPositions = kStepPages * kPageTokens;
constexpr int kScores = kStepPositions / 2;  // in each lane
constexpr int kSlots = 5;

template <int kHeadSize>
struct Shared {
  SharedRing<kSlots> ring;
  alignas(128) half pieces[kSlots][kStepPages][kPageTokens * kHeadSize];
  // Not in registers: ptxas 13.0 overwrites a wgmma operand that is meant to last through the loop.
  uint4 queries[kAttentionRows / 8][kHeadSize / 8][8];
};

// One of a lane's two rows of queries.
struct QueryRow {
  int token, head;
  int position;
  bool exists;
  float highest = -INFINITY;  // before scaling
  float weight = 0;
};

// Warpgroups take turns at the tensor cores. Left alone, they fall into step and all do their softmax at once.
__device__ void await_turn(int group) { cutlass::arch::NamedBarrier::sync(2 * kGroupThreads, group); }
__device__ void pass_turn(int group) { cutlass::arch::NamedBarrier::arrive(2 * kGroupThreads, (group + 1) % kGroups); }

// Turns the row's scores into weights, and rescales what it has summed so far.
template <int kOutputs>
__device__ __forceinline__ void update_softmax(QueryRow& row, int which, float (&scores)[kScores],
                                               float (&outputs)[kOutputs], float log2_scale) {
  const auto element = [&](int i) { return i / 2 * 4 + which * 2 + i % 2; };
  float highest = row.highest;
#pragma unroll
  for (int i = 0; i < kScores / 2; ++i) highest = fmaxf(highest, scores[element(i)]);
  highest = lanes_max<4>(highest);
  const float shift = __fmul_rn(highest, log2_scale);
  const float decay = fast_exp2(__fmul_rn(row.highest, log2_scale) - shift);
  row.highest = highest;
  row.weight *= decay;
#pragma unroll
  for (int i = 0; i < kScores / 2; ++i)
    row.weight += scores[element(i)] = fast_exp2(fmaf(scores[element(i)], log2_scale, -shift));
  if (!__any_sync(kAllLanes, decay != 1)) return;
#pragma unroll
  for (int i = 0; i < kOutputs / 2; ++i) outputs[element(i)] *= decay;
}

template <int kHeadSize>
__device__ __forceinline__ void store_row(const Attention& attention, const QueryRow& row, int which,
                                          const float (&outputs)[kHeadSize / 2], Operands output) {
  const float factor = __fdividef(1, lanes_sum<4>(row.weight));
  if (!row.exists) return;
  const auto pair = [&](int i) {
    return round_pair(outputs[4 * i + 2 * which] * factor, outputs[4 * i + 2 * which + 1] * factor);
  };
  const auto address = [&](int i) {  // the inverse of column_in_run()
    const int index = row.head * attention.head_size / 2 + 4 * i + place_in_quad();
    return reinterpret_cast<uint32_t*>(output.run(row.token, index / 64 * 16 + index % 16)) + index % 64 / 16;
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

template <int kHeadSize>
__global__ void __launch_bounds__(kGroups* kGroupThreads, 1)
    attend_pages(const __grid_constant__ Attention attention, const Batch batch, const AttentionTask* tasks,
                 const half* queries, Operands output) {
  constexpr int kEightRowsBytes = 8 * kHeadSize * sizeof(half);
  using Rows = SharedOperand<kBlockBytes, kEightRowsBytes>;
  using Values = SharedOperand<kEightRowsBytes, kBlockBytes>;
  extern __shared__ __align__(128) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<kHeadSize>*>(memory);

  const AttentionTask task = tasks[blockIdx.x / attention.kv_heads];
  const int kv_head = blockIdx.x % attention.kv_heads, group = attention.heads / attention.kv_heads;
  const TokenSlot first = batch.slots[task.first_token];
  const auto query_row = [&](int row) {
    const int index = task.first_row + row, token = min(index / group, task.tokens - 1);
    return QueryRow{task.first_token + token, kv_head * group + index % group, first.position + token,
                    index < task.tokens * group};
  };
  const int last_page = query_row(kAttentionRows - 1).position / kPageTokens, steps = last_page / kStepPages + 1;
  const auto copy_piece = [&](int piece) {
    if (threadIdx.x != 0 || piece >= 2 * steps) return;
    const Barrier& filled = shared.ring.reserve(piece, sizeof shared.pieces[0]);
#pragma unroll
    for (int i = 0; i < kStepPages; ++i) {
      // The last page stands in for a missing one, which is masked.
      const int page = batch.pages[first.first_page + min(piece / 2 * kStepPages + i, last_page)];
      const half* from =
          cache_row<kHeadSize>(attention, page, kv_head, piece % 2 == 0 ? HeadKind::kKey : HeadKind::kValue, 0);
      bulk_copy(shared.pieces[piece % kSlots][i], from, sizeof shared.pieces[0][0], filled);
    }
  };
  if (threadIdx.x == 0) shared.ring.initialize(kGroups * kGroupWarps);
  cutlass::arch::fence_view_async_shared();
  const auto copy_step = [&](int step) { copy_piece(2 * step), copy_piece(2 * step + 1); };
  copy_step(0);

  const int warp = warp_index();
  QueryRow rows[2];
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    rows[which] = query_row(16 * warp + 8 * which + quad_index());
    const half* query =
        queries + (static_cast<size_t>(rows[which].token) * attention.heads + rows[which].head) * kHeadSize;
#pragma unroll
    for (int i = 0; i < kHeadSize / 32; ++i) {
      const int run = 4 * i + place_in_quad();
      shared.queries[2 * warp + which][run][quad_index()] = __ldg(reinterpret_cast<const uint4*>(query) + run);
    }
  }
  cutlass::arch::fence_view_async_shared();
  __syncthreads();
  const Rows group_queries(shared.queries[warp / kGroupWarps * kGroupRows / 8]);
  const int unmasked_steps = (query_row(16 * warp).position + 1) / kStepPositions;

  const int warpgroup = warp / kGroupWarps;
  if (warpgroup > 0) await_turn(warpgroup);
  float outputs[kHeadSize / 2] = {};
  for (int step = 0; step < steps; ++step) {
    const Rows keys(shared.pieces[shared.ring.acquire(2 * step)]);
    float scores[kScores] = {};
    multiply_and_wait(scores, [&] {
#pragma unroll
      for (int i = 0; i < kHeadSize / 16; ++i) group_mma(scores, group_queries.step(i), keys.step(i), i > 0);
      pass_turn(warpgroup);
    });
    shared.ring.release(2 * step);
    // Every warpgroup has had its turn since the pieces that these replace.
    copy_step(step + 1);
    if (step >= unmasked_steps) {
#pragma unroll
      for (int i = 0; i < kScores; ++i) {
        if (i / 4 * 8 + i % 2 > rows[i / 2 % 2].position - step * kStepPositions - 2 * place_in_quad())
          scores[i] = -INFINITY;
      }
    }
#pragma unroll
    for (int which = 0; which < 2; ++which) update_softmax(rows[which], which, scores, outputs, attention.log2_scale);
    uint32_t weights[kStepPositions / 16][4];
#pragma unroll
    for (int i = 0; i < kScores / 2; ++i) weights[i / 4][i % 4] = round_pair(scores[2 * i], scores[2 * i + 1]);
    pin(weights);
    const Values values(shared.pieces[shared.ring.acquire(2 * step + 1)]);
    await_turn(warpgroup);
    multiply_and_wait(outputs, [&] {
#pragma unroll
      for (int i = 0; i < kStepPositions / 16; ++i) group_mma<Major::MN>(outputs, weights[i], values.step(i));
    });
    shared.ring.release(2 * step + 1);
  }
  if (warpgroup + 1 < kGroups) pass_turn(warpgroup);
#pragma unroll
  for (int which = 0; which < 2; ++which) store_row<kHeadSize>(attention, rows[which], which, outputs, output);
}

}  // namespace

void prepare_attention_kernel(const Queue& queue) {
  allow_all_shared_memory(attend_pages<64>, queue);
  allow_all_shared_memory(attend_pages<128>, queue);
}

void attend(const Queue& queue, const Attention& attention, const Batch& batch, std::span<const AttentionTask> tasks,
            const half* queries, Operands output) {
  visit_head_size(attention.padded_head_size, [&](auto size) {
    attend_pages<size>
        <<<tasks.size() * attention.kv_heads, kGroups * kGroupThreads, sizeof(Shared<size>), queue.stream()>>>(
            attention, batch, tasks.data(), queries, output);
  });
  check(cudaGetLastError(), "launching attention");
}

}  // namespace quern::cuda
