// The sizes of the KV cache. A page holds each head's keys, then its values, as matrices with a row for each position.
//
// A matrix is bands of 8 rows, and a band is [run of 8 elements][row]. In F16 that is the form which wgmma reads from
// shared memory. In Q8_0 an element is a byte, and each band ends with its scales, as [row][block of 32].
#pragma once

#include "quern/attention.h"

namespace quern::cuda {

constexpr int kRunElements = 8;
constexpr int kBandRows = 8;
constexpr int kPageBands = kPageTokens / kBandRows;
constexpr int kScaledElements = 32;

// Kernels exist for these sizes. The padding is zeros.
constexpr int padded_head_size(int head_size) { return head_size <= 64 ? 64 : head_size <= 128 ? 128 : 256; }

constexpr int cache_band_bytes(CacheType type, int padded_size) {
  return kBandRows * (type == CacheType::kF16 ? 2 * padded_size : padded_size + 2 * padded_size / kScaledElements);
}

constexpr size_t cache_page_bytes(CacheType type, int kv_heads, int head_size) {
  return size_t{2} * kv_heads * kPageBands * cache_band_bytes(type, padded_head_size(head_size));
}

}  // namespace quern::cuda
