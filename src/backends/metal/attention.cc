#include "backends/metal/attention.h"

#include <algorithm>

namespace quern::metal {
namespace {

static_assert(msl::kPageSlots == kPageTokens);

msl::Cache cache_of(Encoder& encoder, const KvCache& cache, const Sequences& sequences) {
  return {.data = encoder.address(cache.data, cache.pages * page_bytes(cache.type, cache.kv_heads, cache.head_size)),
          .table = encoder.view(sequences.pages),
          .starts = encoder.view(sequences.starts),
          .pages = cache.pages,
          .table_width = std::min(sequences.pages.shape[3], divide_up(msl::kMaxPositions, kPageTokens)),
          .heads = cache.kv_heads,
          .head_size = cache.head_size,
          .is_quantized = cache.type == CacheType::kQ8_0};
}

void encode_each_query(Encoder& encoder, msl::AttentionArguments arguments) {
  const int64_t queries = arguments.sequences * arguments.tokens * arguments.heads;
  const int64_t fours = divide_up(arguments.cache.head_size, 4);
  arguments.splits = static_cast<int>(std::clamp<int64_t>(arguments.cache.table_width, 1, msl::kMaxSplits));
  const int64_t floats = queries * arguments.splits * (1 + fours) * 4;
  arguments.partials = encoder.address(encoder.temporary<float>(floats), floats * sizeof(float));
  encoder.dispatch({"one_query"}, arguments, simdgroup_grid(queries * arguments.splits, msl::kOneQueryBytes));
  encoder.dispatch({"merge_splits"}, arguments, thread_grid(queries * fours));
}

template <int kMost>
void encode_many_queries(Encoder& encoder, std::string_view kernel, const msl::AttentionArguments& arguments) {
  static_assert(msl::many_queries_bytes(kMost) <= kMaxGroupBytes);
  const int64_t sharing = arguments.tokens * (arguments.heads / arguments.cache.heads);
  const int64_t groups = arguments.sequences * arguments.cache.heads * divide_up(sharing, msl::kGroupQueries);
  encoder.dispatch({kernel}, arguments, {groups, msl::kAttentionThreads, msl::many_queries_bytes(kMost)});
}

}  // namespace

size_t page_bytes(CacheType type, int kv_heads, int head_size) {
  return 2 * msl::cache_part_bytes(type == CacheType::kQ8_0, head_size) * kv_heads;
}

void encode(Encoder& encoder, const StoreKvCall& call) {
  const auto [sequences, tokens, heads, head_size] = call.keys.shape.sizes;
  const msl::StoreArguments arguments{cache_of(encoder, call.cache, call.sequences), encoder.view(call.keys),
                                      encoder.view(call.values), sequences, tokens};
  encoder.dispatch({"store_kv"}, arguments,
                   thread_grid(sequences * tokens * heads * 2 * divide_up(head_size, msl::kCacheBlock)));
}

void encode(Encoder& encoder, const AttentionCall& call, Form form) {
  const AttentionOptions& options = call.options;
  const msl::AttentionArguments arguments{.cache = cache_of(encoder, call.cache, call.sequences),
                                          .queries = encoder.view(call.queries),
                                          .out = encoder.view(call.out),
                                          .mask = encoder.view(options.mask),
                                          .sinks = encoder.view(options.sinks),
                                          .lengths = encoder.view(options.lengths),
                                          .sequences = call.out.shape[0],
                                          .tokens = call.out.shape[1],
                                          .heads = call.out.shape[2],
                                          .window = options.window,
                                          .mask_width = options.mask ? options.mask->shape[3] : msl::kMaxPositions,
                                          .scale = options.scale.value_or(1),
                                          .soft_cap = options.soft_cap,
                                          .alibi_max_bias = options.alibi_max_bias,
                                          .is_causal = options.causal};
  if (form == Form::kVectors) return encode_each_query(encoder, arguments);
  if (call.cache.head_size <= 64) return encode_many_queries<64>(encoder, "many_queries_64", arguments);
  if (call.cache.head_size <= 128) return encode_many_queries<128>(encoder, "many_queries_128", arguments);
  encode_many_queries<msl::kMaxHeadSize>(encoder, "many_queries_256", arguments);
}

}  // namespace quern::metal
