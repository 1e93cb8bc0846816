// One head's part of a page of the KV cache: keys as [element][position], then values as [position][element].
// In Q8_0 the elements are bytes, and the keys' and then the values' scales follow, as [block of 32][position].
#pragma once

#include "backends/cpu/layout.h"
#include "formats/q8_0.h"
#include "quern/attention.h"

namespace quern::cpu {

// Which limits a head of Q8_0 to 256 elements.
constexpr int kMostScaledBlocks = 8;

struct HeadPage {
  int head_size;
  CacheType type = CacheType::kF16;

  [[nodiscard]] int value_stride() const { return round_up(head_size, kMaxLanes); }
  [[nodiscard]] int scaled_blocks() const {
    return type == CacheType::kF16 ? 0 : divide_up(head_size, Q8_0::kBlockWeights);
  }

  // These are in bytes.
  [[nodiscard]] size_t values_start() const { return matrix_bytes(head_size); }
  [[nodiscard]] size_t key_scales_start() const { return values_start() + matrix_bytes(value_stride()); }
  [[nodiscard]] size_t value_scales_start() const { return key_scales_start() + scales_bytes(); }
  [[nodiscard]] size_t bytes() const { return value_scales_start() + scales_bytes(); }

 private:
  [[nodiscard]] size_t matrix_bytes(size_t width) const {
    return width * kPageTokens * (type == CacheType::kF16 ? sizeof(Half) : sizeof(int8_t));
  }
  [[nodiscard]] size_t scales_bytes() const { return sizeof(Half) * scaled_blocks() * kPageTokens; }
};

}  // namespace quern::cpu
