// Attention with a simdgroup for each query and split of its context. Page p belongs to split p % kMaxSplits, so the
// order of a query's sums depends on nothing but its own keys.
#pragma once

#include "backends/metal/kernels/query.metal"

namespace quern {
namespace msl {

inline device float4* partial_of(constant AttentionArguments& call, Place place, long split) {
  const long query = (place.a * call.tokens + place.b) * call.heads + place.c;
  return reinterpret_cast<device float4*>(call.partials) +
         (query * call.splits + split) * (1 + divide_up(call.cache.head_size, 4));
}

// Keys go by in runs of 32. For scores a lane has one key, and for sums it has one or two fours of every value. With a
// head of up to 64, the two halves of the simdgroup take values in turn.
inline void one_query(constant AttentionArguments& call, Thread self) {
  Place place;
  place.a = self.simdgroup_item();
  place.c = take(place.a, call.heads);
  const long split = take(place.a, call.splits);
  place.b = take(place.a, call.tokens);
  if (place.a >= call.sequences) return;
  const Query query = query_at(call, place);
  const long kv_head = uint(place.c) / uint(call.heads / call.cache.heads);

  const uint fours = uint(divide_up(call.cache.head_size, 4));
  // Runs take two arrays of weights in turn, which spares them a second barrier.
  threadgroup float* both_weights = self.memory + self.simdgroup * (kOneQueryBytes / 4);
  uint runs = 0;
  threadgroup float4* elements = fours_at(both_weights + 2 * kLanes);
  const Row row = row_at(call.queries, place, call.cache.head_size);
  for (uint four = self.lane; four < fours; four += kLanes) elements[four] = load(row, 4 * four);
  simdgroup_barrier(mem_flags::mem_threadgroup);

  const uint teams = fours <= kLanes / 2 ? 2 : 1, team_lanes = kLanes / teams;
  const uint team = self.lane / team_lanes, own_four = self.lane % team_lanes;
  float highest = -INFINITY, total = query.is_spoilt ? NAN : 0.0F;
  float4 sums = float4(0.0F), later_sums = float4(0.0F);
  const long first_page = query.first / kPageSlots;
  for (long page = first_page + ((split - first_page) & (kMaxSplits - 1)); page * kPageSlots < query.end;
       page += kMaxSplits) {
    const CachePart keys = part_of(call.cache, place.a, page * kPageSlots, kv_head, false);
    const CachePart values = part_of(call.cache, place.a, page * kPageSlots, kv_head, true);
    const uint first = uint(max(query.first - page * kPageSlots, long(0)));
    const uint end = uint(min(query.end - page * kPageSlots, long(kPageSlots)));
    if (first < end && keys.data == nullptr) {
      total = NAN;
      break;
    }
    for (uint run = first; run < end; run += kLanes) {
      const uint slot = run + self.lane;
      float score = -INFINITY;
      if (slot < end) {
        float4 products = float4(0.0F);
        for (uint four = 0; four < fours; ++four) products = fma(elements[four], keys.at(slot, four), products);
        score = score_of(call, query, page * kPageSlots + slot, sum_of(products));
      }
      const float raised = max(highest, simd_max(score));
      const float fading = odds(highest, raised), weight = odds(score, raised);
      highest = raised;
      total = total * fading + weight;
      sums *= fading;
      later_sums *= fading;

      threadgroup float* weights = both_weights + runs++ % 2 * kLanes;
      weights[self.lane] = weight;
      simdgroup_barrier(mem_flags::mem_threadgroup);
      for (uint i = team; own_four < fours && i < min(end - run, uint(kLanes)); i += teams) {
        sums = fma(float4(weights[i]), values.at(run + i, own_four), sums);
        if (own_four + kLanes < fours)
          later_sums = fma(float4(weights[i]), values.at(run + i, own_four + kLanes), later_sums);
      }
    }
  }

  total = simd_sum(total);
  if (teams == 2) sums += simd_shuffle_xor(sums, ushort(kLanes / 2));
  device float4* partial = partial_of(call, place, split);
  if (self.lane == 0) partial[0] = float4(highest, total, 0.0F, 0.0F);
  if (self.lane < fours) partial[1 + self.lane] = sums;
  if (self.lane + kLanes < fours) partial[1 + self.lane + kLanes] = later_sums;
}

// A thread takes four elements of a result. A split that saw no key adds nothing, not even a rounding.
inline void merge_splits(constant AttentionArguments& call, Thread self) {
  Place place;
  place.a = self.item();
  const long four = take(place.a, divide_up(call.cache.head_size, 4));
  place.c = take(place.a, call.heads);
  place.b = take(place.a, call.tokens);
  if (place.a >= call.sequences) return;

  float highest = -INFINITY, total = 0;
  for (int split = 0; split < call.splits; ++split) highest = max(highest, partial_of(call, place, split)[0].x);
  float4 sums = float4(0.0F);
  for (int split = 0; split < call.splits; ++split) {
    device float4* partial = partial_of(call, place, split);
    const float weight = odds(partial[0].x, highest);
    total = fma(weight, partial[0].y, total);
    sums = fma(float4(weight), partial[1 + four], sums);
  }
  store(row_at(call.out, place, call.cache.head_size), 4 * four, sums * final_factor(call, place.c, highest, total));
}

}  // namespace msl
}  // namespace quern

QUERN_KERNEL(one_query, AttentionArguments)
QUERN_KERNEL(merge_splits, AttentionArguments)
