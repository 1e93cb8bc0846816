// Attention on simdgroup matrices. A group takes 32 queries that share a head of the cache, and each simdgroup eight of
// them. Keys and then values pass through one tile in the group's memory.
//
// Which lane holds which element of a matrix is unspecified. So scores go through a simdgroup's own sheet of 8 x 32,
// where four lanes look after each query, and sums fade by a product with a diagonal matrix.
#pragma once

#include "backends/metal/kernels/query.metal"

namespace quern {
namespace msl {

QUERN_CONSTANT int kSheetColumns = 32;

// For heads of up to kMost elements.
template <int kMost>
struct QueryRows {
  static QUERN_CONSTANT int kKeys = keys_at_once(kMost);
  static QUERN_CONSTANT int kStride = key_stride(kMost);

  threadgroup float* tile;
  threadgroup float* sheet;
  threadgroup float* own;  // this lane's first four in the sheet. Its second lies 16 further on
  uint own_row, own_column;
  int eights;  // of a head
  simdgroup_float8x8 queries[kMost / 8], sums[kMost / 8];
  float highest, total;  // the total is of this lane's keys

  threadgroup float* diagonal() const { return sheet + 8 * kSheetColumns; }

  void start(Thread self, Row row) {
    tile = self.memory;
    sheet = tile + kKeys * kStride + self.simdgroup * kSheetFloats;
    own_row = self.lane / 4;
    own_column = self.lane % 4 * 4;
    own = sheet + own_row * kSheetColumns + own_column;
    eights = int(divide_up(row.size, 8));
    highest = -INFINITY;
    total = 0;
    diagonal()[self.lane] = diagonal()[self.lane + kLanes] = 0;
    QUERN_UNROLL
    for (int first = 0; first < kMost; first += kSheetColumns) {
      for (int i = 0; i < kSheetColumns; i += 16) *fours_at(own + i) = load(row, first + own_column + i);
      simdgroup_barrier(mem_flags::mem_threadgroup);
      QUERN_UNROLL
      for (int i = 0; i < kSheetColumns; i += 8) {
        simdgroup_load(queries[(first + i) / 8], sheet + i, kSheetColumns);
        sums[(first + i) / 8] = make_filled_simdgroup_matrix<float, 8, 8>(0.0F);
      }
      simdgroup_barrier(mem_flags::mem_threadgroup);
    }
  }

  // Fills the tile from slot `start` on, with zeros outside [first, end): other slots may hold anything.
  void load_tile(Thread self, CachePart part, uint start, uint first, uint end) const {
    const uint fours = 2 * eights;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (uint i = self.index(); i < kKeys * fours; i += kAttentionThreads) {
      const uint key = part.is_values ? i / fours : i % kKeys, four = part.is_values ? i % fours : i / kKeys;
      const bool exists = part.data != nullptr && key >= first && key < end && four < part.fours;
      fours_at(tile + key * kStride)[four] = exists ? part.at(start + key, four) : float4(0.0F);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  // Leaves the products of queries and keys in the sheet.
  void multiply_keys() {
    for (int key = 0; key < kKeys; key += 8) {
      simdgroup_float8x8 products = make_filled_simdgroup_matrix<float, 8, 8>(0.0F), keys;
      QUERN_UNROLL
      for (int i = 0; i < kMost / 8; ++i) {
        if (i >= eights) continue;
        simdgroup_load(keys, tile + key * kStride + 8 * i, kStride, ulong2(0), true);
        simdgroup_multiply_accumulate(products, queries[i], keys, products);
      }
      simdgroup_store(products, sheet + key, kSheetColumns);
    }
    simdgroup_barrier(mem_flags::mem_threadgroup);
  }

  // Turns those into weights, and tells whether any query's sums must fade. A NaN stays in its query's total: in the
  // sums, the diagonal's zeros would spread it to the others.
  bool weigh(constant AttentionArguments& call, const thread Query& query, long first_key, bool has_page) {
    float4 scores[kKeys / 16];
    float raised = highest;
    QUERN_UNROLL
    for (int i = 0; i < kKeys / 16; ++i) {
      scores[i] = *fours_at(own + 16 * i);
      for (int j = 0; j < 4; ++j) {
        const long key = first_key + 16 * i + own_column + j;
        scores[i][j] = !sees(query, key) ? -INFINITY : has_page ? score_of(call, query, key, scores[i][j]) : NAN;
      }
      raised = max(raised, highest_of(scores[i]));
    }
    raised = max(raised, simd_shuffle_xor(raised, ushort(1)));
    raised = max(raised, simd_shuffle_xor(raised, ushort(2)));
    const float fading = raised == highest ? 1.0F : odds(highest, raised);
    highest = raised;
    total *= fading;
    QUERN_UNROLL
    for (int i = 0; i < kKeys / 16; ++i) {
      const float4 weights = odds(scores[i], raised);
      total += sum_of(weights);
      *fours_at(own + 16 * i) = select(weights, float4(0.0F), isnan(weights));
    }
    if (own_column == 0) diagonal()[9 * own_row] = fading;
    return simd_any(fading != 1);
  }

  void add_values(bool fades) {
    simdgroup_float8x8 factors, values;
    if (fades) {
      simdgroup_load(factors, diagonal(), 8);
      QUERN_UNROLL
      for (int i = 0; i < kMost / 8; ++i) {
        if (i < eights) simdgroup_multiply(sums[i], factors, sums[i]);
      }
    }
    for (int key = 0; key < kKeys; key += 8) {
      simdgroup_load(factors, sheet + key, kSheetColumns);
      QUERN_UNROLL
      for (int i = 0; i < kMost / 8; ++i) {
        if (i >= eights) continue;
        simdgroup_load(values, tile + key * kStride + 8 * i, kStride);
        simdgroup_multiply_accumulate(sums[i], factors, values, sums[i]);
      }
    }
  }

  void finish(constant AttentionArguments& call, const thread Query& query, Row out) {
    total += simd_shuffle_xor(total, ushort(1));
    total += simd_shuffle_xor(total, ushort(2));
    const float factor = query.is_spoilt ? NAN : final_factor(call, query.place.c, highest, total);
    QUERN_UNROLL
    for (int first = 0; first < kMost; first += kSheetColumns) {
      simdgroup_barrier(mem_flags::mem_threadgroup);
      QUERN_UNROLL
      for (int i = 0; i < kSheetColumns; i += 8) simdgroup_store(sums[(first + i) / 8], sheet + i, kSheetColumns);
      simdgroup_barrier(mem_flags::mem_threadgroup);
      for (int i = 0; i < kSheetColumns; i += 16) store(out, first + own_column + i, *fours_at(own + i) * factor);
    }
  }
};

// The queries of a head of the cache are numbered token by token.
inline Query numbered_query(constant AttentionArguments& call, long sequence, long kv_head, long number) {
  const long sharing = call.heads / call.cache.heads;
  const long head = kv_head * sharing + take(number, sharing);
  return query_at(call, {sequence, number, head});
}

template <int kMost>
void many_queries(constant AttentionArguments& call, Thread self) {
  const long count = call.tokens * (call.heads / call.cache.heads);
  long sequence = self.group;
  const long first_number = take(sequence, divide_up(count, kGroupQueries)) * kGroupQueries;
  const long kv_head = take(sequence, call.cache.heads);
  const long last_number = min(first_number + kGroupQueries, count) - 1, number = first_number + self.index() / 4;
  const long first = numbered_query(call, sequence, kv_head, first_number).first;
  const long end = numbered_query(call, sequence, kv_head, last_number).end;
  const Query query = numbered_query(call, sequence, kv_head, min(number, last_number));
  const long size = call.cache.head_size;

  constexpr int kKeys = keys_at_once(kMost);
  QueryRows<kMost> rows;
  rows.start(self, row_at(call.queries, query.place, size));
  for (long key = first / kKeys * kKeys; key < end; key += kKeys) {
    const uint slot = uint(key) % kPageSlots;
    const uint first_kept = uint(max(first - key, long(0))), end_kept = uint(min(end - key, long(kKeys)));
    const CachePart keys = part_of(call.cache, sequence, key, kv_head, false);
    rows.load_tile(self, keys, slot, first_kept, end_kept);
    rows.multiply_keys();
    const bool fades = rows.weigh(call, query, key, keys.data != nullptr);
    rows.load_tile(self, part_of(call.cache, sequence, key, kv_head, true), slot, first_kept, end_kept);
    rows.add_values(fades);
  }
  rows.finish(call, query, row_at(call.out, query.place, number <= last_number ? size : 0));
}

inline void many_queries_64(constant AttentionArguments& call, Thread self) { many_queries<64>(call, self); }
inline void many_queries_128(constant AttentionArguments& call, Thread self) { many_queries<128>(call, self); }
inline void many_queries_256(constant AttentionArguments& call, Thread self) { many_queries<256>(call, self); }

}  // namespace msl
}  // namespace quern

QUERN_KERNEL(many_queries_64, AttentionArguments)
QUERN_KERNEL(many_queries_128, AttentionArguments)
QUERN_KERNEL(many_queries_256, AttentionArguments)
