// The KV cache. A page has the keys and then the values of each head, in fours of half or of char. Keys are
// [four][slot] and values [slot][four], which is how the lanes of one query read them. A Q8_0 part ends with its
// scales, as [block][slot].
#pragma once

#include "backends/metal/kernels/views.metal"

namespace quern {
namespace msl {

// The keys or the values of one head on one page.
struct CachePart {
  device uint8_t* data;  // null if the position or its page is out of range
  uint fours;
  bool is_values, is_quantized;

  uint index(uint slot, uint four) const { return is_values ? slot * fours + four : four * kPageSlots + slot; }

  device half* scale(uint slot, uint four) const {
    return reinterpret_cast<device half*>(data + kPageSlots * fours * 4) + four / (kCacheBlock / 4) * kPageSlots + slot;
  }

  float4 at(uint slot, uint four) const {
    if (!is_quantized) return float4(reinterpret_cast<device half4*>(data)[index(slot, four)]);
    return float(*scale(slot, four)) * float4(reinterpret_cast<device char4*>(data)[index(slot, four)]);
  }
};

inline CachePart part_of(constant Cache& cache, long sequence, long position, long head, bool is_values) {
  CachePart part = {nullptr, uint(divide_up(cache.head_size, 4)), is_values, cache.is_quantized};
  if (position < 0 || position / kPageSlots >= cache.table_width) return part;
  const long page = load_index(cache.table, {0, 0, sequence}, position / kPageSlots);
  if (page < 0 || page >= cache.pages) return part;
  const long number = (page * cache.heads + head) * 2 + (is_values ? 1 : 0);
  part.data = cache.data + number * cache_part_bytes(cache.is_quantized, cache.head_size);
  return part;
}

// Negative if it is out of range.
inline long start_of(constant Cache& cache, long sequence, long tokens) {
  const long start = load_index(cache.starts, {0, 0, 0}, sequence);
  return start <= kMaxPositions - tokens ? start : -1;
}

// A thread takes one block of a key or a value.
inline void store_kv(constant StoreArguments& call, Thread self) {
  constant Cache& cache = call.cache;
  long sequence = self.item();
  const uint first = uint(take(sequence, divide_up(cache.head_size, kCacheBlock))) * (kCacheBlock / 4);
  const bool is_values = take(sequence, 2) == 1;
  const long head = take(sequence, cache.heads);
  const long token = take(sequence, call.tokens);
  if (sequence >= call.sequences) return;
  const long start = start_of(cache, sequence, call.tokens);
  const CachePart part = part_of(cache, sequence, start < 0 ? start : start + token, head, is_values);
  if (part.data == nullptr) return;

  const Place place = {sequence, token, head};
  const Row row = is_values ? row_at(call.values, place, cache.head_size) : row_at(call.keys, place, cache.head_size);
  const uint slot = uint(start + token) % kPageSlots, end = min(first + kCacheBlock / 4, part.fours);
  if (!part.is_quantized) {
    for (uint four = first; four < end; ++four) {
      reinterpret_cast<device half4*>(part.data)[part.index(slot, four)] = half4(load(row, 4 * four));
    }
    return;
  }

  float peak = 0;
  for (uint four = first; four < end; ++four) {
    const float4 numbers = load(row, 4 * four);
    peak = max(peak, highest_of(select(fabs(numbers), float4(INFINITY), isnan(numbers))));
  }
  const float scale = peak / 127;
  const bool fits = scale <= 65504;
  const float inverse = scale > 0 ? 1 / scale : 0.0F;
  *part.scale(slot, first) = half(fits ? scale : NAN);
  for (uint four = first; four < end; ++four) {
    const float4 codes = fits ? round(load(row, 4 * four) * inverse) : float4(0.0F);
    reinterpret_cast<device char4*>(part.data)[part.index(slot, four)] = char4(codes);
  }
}

}  // namespace msl
}  // namespace quern

QUERN_KERNEL(store_kv, StoreArguments)
