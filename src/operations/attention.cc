// The functions of quern/attention.h.
#include "quern/attention.h"

#include <cmath>

#include "backends/operations.h"
#include "operations/arguments.h"

namespace quern {
namespace {

constexpr int kMaxHeadSize = 256;
constexpr int kMaxKvHeads = 1 << 16;
constexpr int kCacheAlignment = 16;

size_t bytes_of(const Arguments& arguments, const KvCache& cache) {
  if (cache.type != CacheType::kF16 && cache.type != CacheType::kQ8_0) {
    arguments.refuse("there is no cache type {}", static_cast<int>(cache.type));
  }
  arguments.require_within("the cache's number of pages", cache.pages, 0, kMaxCount / kPageTokens);
  arguments.require_within("the cache's kv_heads", cache.kv_heads, 1, kMaxKvHeads);
  arguments.require_within("the cache's head_size", cache.head_size, 1, kMaxHeadSize);
  return cache.pages * operations_of(cache.device).attention.page_bytes(cache.type, cache.kv_heads, cache.head_size);
}

// The cache's memory as a tensor, for the checks that all views get.
Tensor memory_of(const Arguments& arguments, const KvCache& cache) {
  if (reinterpret_cast<uintptr_t>(cache.data) % kCacheAlignment != 0) {
    arguments.refuse("the cache is at {}, which isn't aligned to {} bytes", cache.data, kCacheAlignment);
  }
  const auto words = static_cast<int64_t>(bytes_of(arguments, cache) / sizeof(int64_t));
  return {cache.data, DataType::kI64, {words}, cache.device};
}

Sequences checked(const Arguments& arguments, const Sequences& sequences, int64_t count) {
  const ConstTensor pages = arguments.input("pages", sequences.pages, Holds::kIndexes);
  arguments.require_shape("pages", sequences.pages.shape, {count, pages.shape[3]});
  return {pages, arguments.shaped("starts", sequences.starts, {count}, Holds::kIndexes)};
}

// The rest read the host's memory.

int64_t start_of(const Arguments& arguments, const Sequences& sequences, int64_t sequence, int64_t tokens) {
  const int64_t start = index_at(sequences.starts, 0, 0, 0, sequence);
  arguments.require_within("a sequence's start", start, 0, kMaxCount - tokens);
  return start;
}

void require_pages(const Arguments& arguments, const KvCache& cache, const ConstTensor& pages, int64_t sequence,
                   int64_t first_position, int64_t length) {
  if (length > pages.shape[3] * kPageTokens) {
    arguments.refuse("sequence {} has {} positions, but its {} pages hold {}", sequence, length, pages.shape[3],
                     pages.shape[3] * kPageTokens);
  }
  for (int64_t column = first_position / kPageTokens; column * kPageTokens < length; ++column) {
    const int64_t page = index_at(pages, 0, 0, sequence, column);
    if (page < 0 || page >= cache.pages) {
      arguments.refuse("pages[{}, {}] is {}, but the cache has {} pages", sequence, column, page, cache.pages);
    }
  }
}

AttentionOptions completed(const Arguments& arguments, AttentionOptions options, const Shape& queries) {
  if (!options.scale) options.scale = static_cast<float>(1 / std::sqrt(static_cast<double>(queries[3])));
  arguments.require_finite("scale", *options.scale);
  arguments.require_within("window", options.window, 0, kMaxCount);
  arguments.require_not_negative("soft_cap", options.soft_cap);
  arguments.require_not_negative("alibi_max_bias", options.alibi_max_bias);
  if (options.mask) {
    const int64_t positions = arguments.input("mask", *options.mask).shape[3];
    arguments.require_rank("mask", options.mask->shape, 1);
    options.mask = arguments.broadcast("mask", *options.mask, {queries[0], queries[2], queries[1], positions});
  }
  if (options.sinks) options.sinks = arguments.shaped("sinks", *options.sinks, {queries[2]});
  if (options.lengths) options.lengths = arguments.shaped("lengths", *options.lengths, {queries[0]}, Holds::kIndexes);
  return options;
}

}  // namespace

size_t KvCache::bytes() const { return bytes_of(Arguments("KvCache", device), *this); }

void store_kv(const ConstTensor& keys, const ConstTensor& values, const KvCache& cache, const Sequences& sequences,
              Stream stream) {
  Arguments arguments("store_kv", cache.device);
  arguments.output("the cache", memory_of(arguments, cache), Holds::kEither);
  const ConstTensor new_keys = arguments.input("keys", keys);
  arguments.require_rank("keys", keys.shape, 4, 4);
  const int64_t count = keys.shape[0];
  const int64_t tokens = keys.shape[1];
  arguments.require_shape("keys", keys.shape, {count, tokens, cache.kv_heads, cache.head_size});
  arguments.require_within("the number of tokens", tokens, 0, kMaxCount);
  const StoreKvCall call{new_keys, arguments.shaped("values", values, keys.shape), cache,
                         checked(arguments, sequences, count)};
  if (keys.shape.elements() == 0) return;
  for (int64_t sequence = 0; arguments.is_on_host() && sequence < count; ++sequence) {
    const int64_t start = start_of(arguments, call.sequences, sequence, tokens);
    require_pages(arguments, cache, call.sequences.pages, sequence, start, start + tokens);
  }
  operations_of(cache.device).attention.store_kv(call, stream);
}

void attention(const ConstTensor& queries, const KvCache& cache, const Sequences& sequences, const Tensor& out,
               const AttentionOptions& options, Stream stream) {
  Arguments arguments("attention", out.device);
  const Tensor result = arguments.output("out", out);
  const ConstTensor asked = arguments.input("queries", queries, Holds::kNumbers, &result);
  arguments.input("the cache", memory_of(arguments, cache), Holds::kEither);
  arguments.require_rank("queries", queries.shape, 4, 4);
  arguments.require_shape("out", out.shape, queries.shape);
  const auto [count, tokens, heads, head_size] = asked.shape.sizes;
  if (head_size != cache.head_size) {
    arguments.refuse("the queries' heads have {} elements, but the cache's have {}", head_size, cache.head_size);
  }
  if (heads % cache.kv_heads != 0) {
    arguments.refuse("the queries have {} heads, which isn't a multiple of the cache's {}", heads, cache.kv_heads);
  }
  arguments.require_within("the number of tokens", tokens, 0, kMaxCount);
  const AttentionCall call{asked, cache, checked(arguments, sequences, count),
                           completed(arguments, options, asked.shape), result};
  if (out.shape.elements() == 0) return;
  for (int64_t sequence = 0; arguments.is_on_host() && sequence < count; ++sequence) {
    const int64_t end = start_of(arguments, call.sequences, sequence, tokens) + tokens;
    const int64_t length = call.options.lengths ? index_at(*call.options.lengths, 0, 0, 0, sequence) : end;
    arguments.require_within("a sequence's length", length, 0, kMaxCount);
    require_pages(arguments, cache, call.sequences.pages, sequence, 0, length);
  }
  operations_of(out.device).attention.attention(call, stream);
}

}  // namespace quern
