// The calls of attention_operations.h, as dispatches.
#pragma once

#include "backends/attention_operations.h"
#include "backends/metal/products.h"

namespace quern::metal {

size_t page_bytes(CacheType type, int kv_heads, int head_size);
void encode(Encoder& encoder, const StoreKvCall& call);
void encode(Encoder& encoder, const AttentionCall& call, Form form);

}  // namespace quern::metal
