#include <fmt/core.h>

#include "backends/cuda/attention/cache_layout.h"
#include "backends/cuda/attention/operation_kernels.h"
#include "backends/operations.h"
#include "quern/error.h"

namespace quern::cuda {
namespace {

// Of a sequence, for each head of the cache. The choice ignores the rest of the batch, so that results do too.
constexpr int64_t kMostFewQueries = 16;
constexpr int64_t kMostQueries = 1 << 30;

class CudaAttention final : public AttentionOperations {
 public:
  [[nodiscard]] size_t page_bytes(CacheType type, int kv_heads, int head_size) const override {
    return cache_page_bytes(type, kv_heads, head_size);
  }

  void store_kv(const StoreKvCall& call, Stream stream) const override {
    store_in_cache(Launch(call.cache.device, stream), call);
  }

  void attention(const AttentionCall& call, Stream stream) const override {
    const int64_t queries = call.out.shape[1] * call.out.shape[2];
    if (queries > kMostQueries)
      throw Error(fmt::format("attention: a sequence has {} queries, but CUDA takes {}", queries, kMostQueries));
    const Launch launch(call.cache.device, stream);
    if (queries / call.cache.kv_heads <= kMostFewQueries) {
      attend_with_few_queries(launch, call);
    } else {
      attend_with_many_queries(launch, call);
    }
  }
};

}  // namespace

const AttentionOperations& attention_operations() {
  static const CudaAttention operations;
  return operations;
}

}  // namespace quern::cuda
