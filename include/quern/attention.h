// Attention over a paged cache. operations.h has the rules that all operations follow.
#pragma once

#include <optional>

#include "quern/tensor.h"

namespace quern {

// A page holds this many positions of one sequence.
constexpr int kPageTokens = 64;

enum class CacheType { kF16, kQ8_0 };

// A pool of pages in the caller's memory. The layout inside a page is the device's own, and only store_kv() writes it.
// The memory needs no clearing.
struct KvCache {
  void* data = nullptr;  // bytes() long, and aligned to 16
  CacheType type = CacheType::kF16;
  int64_t pages = 0;
  int kv_heads = 0;
  int head_size = 0;  // up to 256
  Device device;

  [[nodiscard]] size_t bytes() const;
};

// Where a batch of sequences stands. Token t of sequence s is at position starts[s] + t.
struct Sequences {
  ConstTensor pages;   // [sequences, pages]: pages[s, p / kPageTokens] holds position p
  ConstTensor starts;  // [sequences]
};

// Writes keys and values, both [sequences, tokens, kv_heads, head_size]. They end their sequences: whatever the cache
// held at later positions is lost.
void store_kv(const ConstTensor& keys, const ConstTensor& values, const KvCache& cache, const Sequences& sequences,
              Stream stream = {});

// A score is scale * query . key, then capped, then given its ALiBi and mask terms.
struct AttentionOptions {
  std::optional<float> scale;  // 1 / sqrt(head_size) if absent
  bool causal = true;          // a query sees no later position
  int64_t window = 0;          // nor one that is this far back or farther; 0 for no limit
  float soft_cap = 0;          // soft_cap * tanh(score / soft_cap); 0 for none
  float alibi_max_bias = 0;    // as in alibi(); 0 for none
  // Broadcasts to [sequences, heads, tokens, positions]. Positions past its end are hidden.
  std::optional<ConstTensor> mask;
  std::optional<ConstTensor> sinks;  // [heads]: one more score in each softmax, which has no value
  // [sequences]: how many positions each has in the cache, if that isn't starts + tokens
  std::optional<ConstTensor> lengths;
};

// Queries and output are [sequences, tokens, heads, head_size]. Query head h uses the cache's head
// h / (heads / kv_heads). A query that sees no key gets zeros.
void attention(const ConstTensor& queries, const KvCache& cache, const Sequences& sequences, const Tensor& out,
               const AttentionOptions& options = {}, Stream stream = {});

}  // namespace quern
