#include <algorithm>

#include "backends/cpu/attention.h"
#include "backends/cpu/convert.h"
#include "backends/cpu/page_writer.h"
#include "backends/cpu/shared_pool.h"
#include "backends/operations.h"

namespace quern::cpu {
namespace {

int64_t offset_of(const ConstTensor& tensor, int64_t a, int64_t b, int64_t c) {
  return a * tensor.strides[0] + b * tensor.strides[1] + c * tensor.strides[2];
}

int entry_of(const ConstTensor& numbers, int64_t sequence) {
  return static_cast<int>(read_index(numbers, sequence * numbers.strides[3]));
}

HeadPage layout_of(const KvCache& cache) { return {cache.head_size, cache.type}; }

std::byte* page_of(const KvCache& cache, const ConstTensor& pages, int64_t sequence, int64_t kv_head, int position) {
  const int64_t page = read_index(pages, sequence * pages.strides[2] + position / kPageTokens * pages.strides[3]);
  return static_cast<std::byte*>(cache.data) + (page * cache.kv_heads + kv_head) * layout_of(cache).bytes();
}

class CallJob final : public AttentionJob {
 public:
  explicit CallJob(const AttentionCall& call) : call_(call), count_(call.out.shape[1]) {
    const AttentionOptions& options = call.options;
    layout = layout_of(call.cache);
    heads = static_cast<int>(call.out.shape[2]);
    kv_heads = call.cache.kv_heads;
    if (options.sinks) {
      sinks_.resize(heads);
      read_floats(*options.sinks, 0, options.sinks->strides[3], sinks_);
    }
    rules = {.scale = options.scale.value_or(1),
             .causal = options.causal,
             .window = static_cast<int>(options.window),
             .soft_cap = options.soft_cap,
             .alibi_max_bias = options.alibi_max_bias,
             .has_mask = options.mask.has_value(),
             .sinks = sinks_};
    if (options.mask) mask_ = *options.mask;
    tokens.reserve(call.out.shape[0] * count_);
    for (int64_t sequence = 0; sequence < call.out.shape[0]; ++sequence) {
      const int start = entry_of(call.sequences.starts, sequence);
      int64_t length = options.lengths ? entry_of(*options.lengths, sequence) : start + count_;
      if (options.mask) length = std::min(length, mask_.shape[3]);
      for (int i = 0; i < count_; ++i) tokens.push_back({sequence, start + i, static_cast<int>(length)});
    }
  }

  // As SharedPool counts it.
  [[nodiscard]] int64_t work() const {
    double positions = 0;
    for (const QueryToken& token : tokens) positions += 1 + token.length;
    return static_cast<int64_t>(std::min(positions * heads * layout.head_size, 1e18));
  }

  [[nodiscard]] const std::byte* page(int64_t token, int kv_head, int position) const override {
    return page_of(call_.cache, call_.sequences.pages, token / count_, kv_head, position);
  }

  void read_query(int64_t token, int head, std::span<float> query) const override {
    read_floats(call_.queries, offset_of(call_.queries, token / count_, token % count_, head), call_.queries.strides[3],
                query);
  }

  void write_result(int64_t token, int head, std::span<const float> result) const override {
    write_floats(result, call_.out, offset_of(call_.out, token / count_, token % count_, head), call_.out.strides[3]);
  }

  void read_mask(int64_t token, int head, int position, std::span<float> terms) const override {
    read_floats(mask_, offset_of(mask_, token / count_, head, token % count_) + position * mask_.strides[3],
                mask_.strides[3], terms);
  }

 private:
  const AttentionCall& call_;
  int64_t count_;  // of each sequence's tokens
  ConstTensor mask_;
  std::vector<float> sinks_;
};

class CpuAttention final : public AttentionOperations {
 public:
  [[nodiscard]] size_t page_bytes(CacheType type, int kv_heads, int head_size) const override {
    return kv_heads * HeadPage{head_size, type}.bytes();
  }

  // A task is one head of one page.
  void store_kv(const StoreKvCall& call, Stream stream) const override {
    const int64_t tokens = call.keys.shape[1], kv_heads = call.cache.kv_heads;
    const int64_t pages = divide_up(tokens - 1, kPageTokens) + 1;
    const SharedPool pool(stream, 32 * call.keys.shape.elements());
    std::vector<PageWriter> writers(pool->threads(), PageWriter(chosen_target()));
    pool->for_each(call.keys.shape[0] * pages * kv_heads, [&](int64_t task, int thread) {
      const int64_t head = task % kv_heads, sequence = task / kv_heads / pages;
      const int64_t start = entry_of(call.sequences.starts, sequence);
      const int64_t first = (start / kPageTokens + task / kv_heads % pages) * kPageTokens;
      std::vector<float> key(call.cache.head_size), value(key.size());
      for (int64_t position = std::max(first, start); position < std::min(first + kPageTokens, start + tokens);
           ++position) {
        read_floats(call.keys, offset_of(call.keys, sequence, position - start, head), call.keys.strides[3], key);
        read_floats(call.values, offset_of(call.values, sequence, position - start, head), call.values.strides[3],
                    value);
        writers[thread].write(layout_of(call.cache),
                              page_of(call.cache, call.sequences.pages, sequence, head, position), position, key,
                              value);
      }
    });
  }

  void attention(const AttentionCall& call, Stream stream) const override {
    const CallJob job(call);
    const SharedPool pool(stream, job.work());
    Attention(chosen_target(), *pool).attend(job);
  }
};

}  // namespace

const AttentionOperations& attention_operations() {
  static const CpuAttention operations;
  return operations;
}

}  // namespace quern::cpu
