// What comes before and after the products of experts.
#pragma once

#include "backends/metal/kernels/views.metal"

namespace quern {
namespace msl {

// Ids that are out of range all count as one more expert.
inline long expert_of(constant SortArguments& call, long pair) {
  const long slot = take(pair, call.slots);
  const long id = load_index(call.ids, {0, 0, pair}, slot);
  return id >= 0 && id < call.experts ? id : call.experts;
}

// A simdgroup lists one expert's pairs, and cuts them into batches. Its first batch is number
// first / kBatchPairs + expert, which leaves room for all before it and needs no pass over them. Spare ones are empty.
inline void sort_pairs(constant SortArguments& call, Thread self) {
  const long expert = self.simdgroup_item();
  if (expert > call.experts) return;
  uint earlier = 0, own = 0;
  for (long pair = self.lane; pair < call.pairs; pair += kLanes) {
    const long id = expert_of(call, pair);
    earlier += id < expert ? 1 : 0;
    own += id == expert ? 1 : 0;
  }
  const long first = simd_sum(earlier), end = first + simd_sum(own);

  device long* order = reinterpret_cast<device long*>(call.order) + first + simd_prefix_exclusive_sum(own);
  for (long pair = self.lane; own > 0; pair += kLanes) {
    if (expert_of(call, pair) == expert) order[--own] = pair;
  }

  device ExpertBatch* batches = reinterpret_cast<device ExpertBatch*>(call.batches) + first / kBatchPairs + expert;
  for (long i = self.lane; i <= end / kBatchPairs - first / kBatchPairs; i += kLanes) {
    const long start = min(first + i * kBatchPairs, end);
    batches[i].expert = expert;
    batches[i].first = start;
    batches[i].count = min(end - start, long(kBatchPairs));
  }
}

// Adds each token's weighted parts to the output, in the order of its slots.
inline void mix_experts(constant MixArguments& call, Thread self) {
  long token = self.item();
  const long column = 4 * take(token, divide_up(call.columns, 4));
  if (token >= call.tokens) return;
  const Row weights = row_at(call.weights, {0, 0, token}, call.slots);
  const Row out = row_at(call.out, {0, 0, token}, call.columns);
  float4 sums = float4(0.0F);
  for (long slot = 0; slot < call.slots; ++slot) {
    sums = fma(float4(load_one(weights, slot)), load(row_at(call.parts, {0, token, slot}, call.columns), column), sums);
  }
  store(out, column, load(out, column) + sums);
}

}  // namespace msl
}  // namespace quern

QUERN_KERNEL(sort_pairs, SortArguments)
QUERN_KERNEL(mix_experts, MixArguments)
