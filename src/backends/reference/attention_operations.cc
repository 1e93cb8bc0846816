#include <algorithm>
#include <array>
#include <cmath>

#include "backends/operations.h"
#include "backends/reference/operations.h"
#include "formats/quantize.h"

namespace quern::reference {
namespace {

constexpr int kBlockWeights = Q8_0::kBlockWeights;

enum Part { kKey, kValue, kParts };

// A page is [position][head][part] rows of a format. A short last block is padded with zeros.
size_t row_bytes(CacheType type, int head_size) {
  if (type == CacheType::kF16) return head_size * sizeof(F16);
  return (head_size + kBlockWeights - 1) / kBlockWeights * sizeof(Q8_0);
}

std::byte* cache_row(const KvCache& cache, const Sequences& sequences, int64_t sequence, int64_t position, int64_t head,
                     Part part) {
  const auto page = static_cast<int64_t>(load(sequences.pages, {0, 0, sequence, position / kPageTokens}));
  const int64_t row = ((page * kPageTokens + position % kPageTokens) * cache.kv_heads + head) * kParts + part;
  return static_cast<std::byte*>(cache.data) + row * row_bytes(cache.type, cache.head_size);
}

// All NaN, if Q8_0 can't hold the values.
Q8_0 quantized(std::span<const double> values) {
  std::array<float, kBlockWeights> padded{};
  Q8_0 block{.d = to_half(NAN)};
  if (!std::ranges::all_of(values, [](double value) { return std::abs(value) <= 127 * 65504; })) return block;
  std::ranges::copy(values, padded.begin());
  quantize(padded, {&block, 1});
  return block;
}

void write_row(CacheType type, std::span<const double> values, std::byte* row) {
  if (type == CacheType::kF16) {
    for (size_t i = 0; i < values.size(); ++i) store(DataType::kF16, row + i * sizeof(F16), values[i]);
    return;
  }
  for (auto* block = reinterpret_cast<Q8_0*>(row); !values.empty(); ++block) {
    const size_t count = std::min<size_t>(values.size(), kBlockWeights);
    *block = quantized(values.first(count));
    values = values.subspan(count);
  }
}

Vector read_row(const KvCache& cache, const std::byte* row) {
  Vector values(cache.head_size);
  for (int i = 0; i < cache.head_size; ++i) {
    values[i] = cache.type == CacheType::kF16
                    ? reinterpret_cast<const F16*>(row)[i].value()
                    : weight_of(reinterpret_cast<const Q8_0*>(row)[i / kBlockWeights], i % kBlockWeights);
  }
  return values;
}

int64_t of_sequence(const ConstTensor& numbers, int64_t sequence) {
  return static_cast<int64_t>(load(numbers, {0, 0, 0, sequence}));
}

int64_t first_visible(const AttentionOptions& options, int64_t position) {
  return options.window > 0 ? std::max<int64_t>(position - options.window + 1, 0) : 0;
}

// `cached` has the positions from 0 on that the sequence has, and that the mask covers.
void attend_one(const AttentionCall& call, const Extents& row, std::span<const KeyValue> cached) {
  const AttentionOptions& options = call.options;
  const auto [sequence, token, head, zero] = row;
  const int64_t position = of_sequence(call.sequences.starts, sequence) + token;
  const double slope = options.alibi_max_bias == 0 ? 0 : alibi_slope(options.alibi_max_bias, head, call.out.shape[2]);
  const Vector query = load_row(call.queries, row);

  std::vector<KeyValue> visible;
  Vector scores;
  const int64_t end = options.causal ? std::min<int64_t>(std::ssize(cached), position + 1) : std::ssize(cached);
  for (int64_t key = first_visible(options, position); key < end; ++key) {
    double score = options.scale.value_or(1) * dot(query, cached[key].key);
    if (options.soft_cap != 0) score = options.soft_cap * std::tanh(score / options.soft_cap);
    score -= slope * static_cast<double>(std::abs(position - key));
    if (options.mask) score += load(*options.mask, {sequence, head, token, key});
    visible.push_back(cached[key]);
    scores.push_back(score);
  }
  if (options.sinks) scores.push_back(load(*options.sinks, {0, 0, 0, head}));
  softmax(scores);
  store_row(call.out, row, mix_values(visible, scores, query.size()));
}

// All queries of a sequence that use one head of the cache.
void attend_group(const AttentionCall& call, int64_t sequence, int64_t kv_head) {
  const AttentionOptions& options = call.options;
  const int64_t tokens = call.out.shape[1];
  const int64_t start = of_sequence(call.sequences.starts, sequence);
  int64_t end = options.lengths ? of_sequence(*options.lengths, sequence) : start + tokens;
  if (options.causal) end = std::min(end, start + tokens);
  if (options.mask) end = std::min(end, options.mask->shape[3]);

  std::vector<std::array<Vector, kParts>> rows(end);
  std::vector<KeyValue> cached(end);
  // Pages that no query sees needn't be valid.
  for (int64_t position = first_visible(options, start); position < end; ++position) {
    for (const Part part : {kKey, kValue}) {
      rows[position][part] =
          read_row(call.cache, cache_row(call.cache, call.sequences, sequence, position, kv_head, part));
    }
    cached[position] = {rows[position][kKey], rows[position][kValue]};
  }

  const int64_t group = call.out.shape[2] / call.cache.kv_heads;
  for (int64_t token = 0; token < tokens; ++token) {
    for (int64_t i = 0; i < group; ++i) attend_one(call, {sequence, token, kv_head * group + i, 0}, cached);
  }
}

class ReferenceAttention final : public AttentionOperations {
 public:
  [[nodiscard]] size_t page_bytes(CacheType type, int kv_heads, int head_size) const override {
    return row_bytes(type, head_size) * kParts * kv_heads * kPageTokens;
  }

  void store_kv(const StoreKvCall& call, Stream /*stream*/) const override {
    for_each_row(call.keys.shape, [&](const Extents& row) {
      const int64_t position = of_sequence(call.sequences.starts, row[0]) + row[1];
      for (const Part part : {kKey, kValue}) {
        write_row(call.cache.type, load_row(part == kKey ? call.keys : call.values, row),
                  cache_row(call.cache, call.sequences, row[0], position, row[2], part));
      }
    });
  }

  void attention(const AttentionCall& call, Stream /*stream*/) const override {
    for (int64_t sequence = 0; sequence < call.out.shape[0]; ++sequence) {
      for (int64_t kv_head = 0; kv_head < call.cache.kv_heads; ++kv_head) attend_group(call, sequence, kv_head);
    }
  }
};

}  // namespace

const AttentionOperations& attention_operations() {
  static const ReferenceAttention operations;
  return operations;
}

}  // namespace quern::reference
