#include "engine/capacity.h"

#include <fmt/core.h>

#include <algorithm>

#include "quern/error.h"

namespace quern {
namespace {

constexpr int64_t kMaxCachedTokens = 1 << 30;
constexpr size_t kScratchBytes = size_t{1} << 30;  // left for a backend's activations
constexpr size_t kLeastContext = 1024;             // on a CPU, mapped weights give way to a cache this small

size_t kv_bytes_per_token(const Plan& plan, CacheType type) {
  size_t elements = 0;
  for (const Step& step : plan.steps) {
    if (const auto* attention = std::get_if<AttentionStep>(&step)) {
      elements += attention->key.weights.rows + attention->value.weights.rows;
    }
  }
  return type == CacheType::kF16 ? elements * sizeof(F16) : elements * sizeof(Q8_0) / Q8_0::kBlockWeights;
}

void check_capacity(const Plan& plan, Device device, Capacity capacity) {
  if (capacity.sequences < 1 || capacity.context < 1 || capacity.context > kMaxCachedTokens ||
      capacity.pages() > pages_for(kMaxCachedTokens)) {
    throw Error(fmt::format("a KV cache holds 1 to {} tokens, not {} x {}", kMaxCachedTokens, capacity.sequences,
                            capacity.context));
  }
  if (plan.position_embedding && capacity.context > plan.position_embedding->rows) {
    throw Error(fmt::format("a context of {} tokens is past the {} positions that this model has embeddings for",
                            capacity.context, plan.position_embedding->rows));
  }
  const bool weights_resident = is_gpu(device);
  const size_t needed = kv_bytes(plan, capacity) + (weights_resident ? weight_bytes(plan) : 0);
  if (const size_t free = free_memory(device); needed > free) {
    throw Error(fmt::format("a KV cache of {} x {} tokens{} needs {} MiB, but {} has {} MiB free", capacity.sequences,
                            capacity.context, weights_resident ? " beside the weights" : "", needed >> 20,
                            to_string(device), free >> 20));
  }
}

}  // namespace

size_t kv_bytes(const Plan& plan, Capacity capacity) {
  return capacity.pages() * kPageTokens * kv_bytes_per_token(plan, capacity.cache_type);
}

int fitting_context(const PlannedModel& model, Device device, int preferred, CacheType cache_type) {
  const size_t free = free_memory(device);
  // Packing adds a little to each row, and experts have many short ones.
  const size_t packed_bytes = weight_bytes(model.plan) / 50 * 51;
  const size_t room = free - std::min(free, packed_bytes + kScratchBytes);
  const size_t fitting =
      std::max(room / std::max<size_t>(kv_bytes_per_token(model.plan, cache_type), 1), kLeastContext);
  return static_cast<int>(std::min<int64_t>({preferred, model.trained_context, static_cast<int64_t>(fitting)}));
}

std::unique_ptr<Engine> start_engine(const Plan& plan, Device device, Capacity capacity, int threads) {
  if (threads < 0) throw Error(fmt::format("the thread count is {}, but must be 0 or more", threads));
  check_capacity(plan, device, capacity);
  const int pages = static_cast<int>(capacity.pages());
  const SequenceLimits limits{.vocabulary = plan.vocabulary(), .context = static_cast<int>(capacity.context)};
  const ExecutorOptions options{.kv_pages = pages, .threads = threads, .cache_type = capacity.cache_type};
  return std::make_unique<Engine>(compile(plan, options, device), pages, limits);
}

}  // namespace quern
