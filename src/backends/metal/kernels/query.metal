// The rules of attention, which both of its forms follow: what a query sees, its scores, and the end of its softmax.
#pragma once

#include "backends/alibi.h"
#include "backends/metal/kernels/activations.metal"
#include "backends/metal/kernels/cache.metal"

namespace quern {
namespace msl {

struct Query {
  Place place;  // sequence, token and head
  long position;
  long first, end;  // of the keys that it may see
  float slope;
  bool is_spoilt;  // its sequence's start or length is out of range
};

inline Query query_at(constant AttentionArguments& call, Place place) {
  const long start = start_of(call.cache, place.a, call.tokens), position = start + place.b;
  const long length = call.lengths.data != nullptr ? load_index(call.lengths, {0, 0, 0}, place.a) : start + call.tokens;
  if (start < 0 || length < 0 || length > call.cache.table_width * kPageSlots) return {place, 0, 0, 0, 0, true};
  return {place,
          position,
          call.window > 0 ? max(position - call.window + 1, long(0)) : 0,
          min(call.is_causal ? min(length, position + 1) : length, call.mask_width),
          alibi_slope(call.alibi_max_bias, place.c, call.heads),
          false};
}

inline bool sees(const thread Query& query, long key) { return key >= query.first && key < query.end; }

// For a key that the query sees.
inline float score_of(constant AttentionArguments& call, const thread Query& query, long key, float product) {
  float score = call.scale * product;
  if (call.soft_cap != 0 && !isnan(score)) score = call.soft_cap * tanh(clamp(score / call.soft_cap, -16.0F, 16.0F));
  if (query.slope != 0) score -= query.slope * fabs(float(query.position - key));
  if (call.mask.data == nullptr) return score;
  return score + load_one(row_at(call.mask, {query.place.a, query.place.c, query.place.b}, call.mask_width), key);
}

// What turns the sums of a head's values, weighted by odds(score, highest), into its result.
inline float final_factor(constant AttentionArguments& call, long head, float highest, float total) {
  float factor = 1;
  if (call.sinks.data != nullptr) {
    const float sink = load_one(only_row(call.sinks, call.heads), head), base = max(highest, sink);
    factor = odds(highest, base);
    total = total * factor + odds(sink, base);
  }
  return total == 0 ? 0.0F : factor / total;
}

}  // namespace msl
}  // namespace quern
