// Stand-alone attention, as a backend sees it. Arguments have been checked, and there are tokens. Every tensor has four
// dimensions, with leading ones added. On the host, the pages and positions that a call uses are in range.
#pragma once

#include "quern/attention.h"

namespace quern {

struct StoreKvCall {
  ConstTensor keys, values;
  KvCache cache;
  Sequences sequences;
};

struct AttentionCall {
  ConstTensor queries;
  KvCache cache;
  Sequences sequences;
  AttentionOptions options;  // the scale is set, and the mask has strides of 0 where it broadcasts
  Tensor out;
};

class AttentionOperations {
 public:
  virtual ~AttentionOperations() = default;

  // A multiple of 16.
  [[nodiscard]] virtual size_t page_bytes(CacheType type, int kv_heads, int head_size) const = 0;
  virtual void store_kv(const StoreKvCall& call, Stream stream) const = 0;
  virtual void attention(const AttentionCall& call, Stream stream) const = 0;
};

}  // namespace quern
