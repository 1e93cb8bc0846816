#include "models/hyperparameters.h"

#include <fmt/core.h>

#include <cmath>
#include <limits>
#include <set>

#include "backends/rope.h"
#include "quern/error.h"

namespace quern {
namespace {

constexpr int kMaxSize = 1 << 24;
constexpr int kMaxHeadSize = 1 << 12;
constexpr int kMaxExperts = 1 << 10;

// Reads one architecture's keys, and remembers which, so that none is ignored.
class Settings {
 public:
  Settings(const Metadata& metadata, std::string_view architecture)
      : metadata_(metadata), prefix_(fmt::format("{}.", architecture)) {}

  // Without a fallback, the key is required.
  template <class T>
  T get(std::string_view key, const std::optional<T>& fallback) {
    const std::string& name = mark_read(key);
    return fallback ? metadata_.get_or<T>(name, *fallback) : metadata_.get<T>(name);
  }

  int size(std::string_view key, std::optional<int64_t> fallback = {}, int limit = kMaxSize) {
    const auto value = get<int64_t>(key, fallback);
    check(value >= 1 && value <= limit, key, value, fmt::format("it must be from 1 to {}", limit));
    return static_cast<int>(value);
  }

  double positive(std::string_view key, std::optional<double> fallback = {}) {
    const auto value = get<double>(key, fallback);
    check(std::isnormal(static_cast<float>(value)) && value > 0, key, value, "it must be positive and finite");
    return value;
  }

  // The key may be absent or hold the value that turns `feature` off.
  template <class T>
  void require_off(std::string_view key, T off, std::string_view feature) {
    const T value = get<T>(key, off);
    check(value == off, key, value, fmt::format("Quern doesn't support {}", feature));
  }

  template <class T>
  void check(bool holds, std::string_view key, const T& value, std::string_view rule) const {
    if (!holds) throw Error(fmt::format("{}{} is {}, but {}", prefix_, key, value, rule));
  }

  const std::string& mark_read(std::string_view key) { return *read_.insert(prefix_ + std::string(key)).first; }

  void refuse_unread() const {
    for (const auto& [key, value] : metadata_.entries()) {
      // The second prefix marks weights that are stored rotated.
      if ((key.starts_with(prefix_) && !read_.contains(key)) || key.starts_with("prism.hadamard.")) {
        throw Error(fmt::format("metadata key {} is not supported, and ignoring it could change the results", key));
      }
    }
  }

 private:
  const Metadata& metadata_;
  std::string prefix_;
  std::set<std::string> read_;
};

void refuse_unsupported_features(Settings& settings, int context) {
  settings.require_off<int64_t>("pooling_type", 0, "embedding models");
  settings.require_off<bool>("attention.causal", true, "attention that isn't causal");
  settings.require_off<double>("attention.max_alibi_bias", 0, "ALiBi");
  settings.require_off<double>("attention.clamp_kqv", 0, "clamped attention");
  settings.require_off<double>("rope.scaling.attn_factor", 1, "scaled rotations");
  const auto window = settings.get<int64_t>("attention.sliding_window", 0);
  settings.check(window == 0 || window >= context, "attention.sliding_window", window,
                 "Quern doesn't support a sliding window shorter than the context");
}

void read_experts(Settings& settings, Mixture mixture, Hyperparameters& model) {
  if (mixture == Mixture::kNever) settings.require_off<int64_t>("expert_count", 0, "experts in this architecture");
  if (mixture != Mixture::kAlways && settings.get<int64_t>("expert_count", 0) == 0) {
    return settings.require_off<int64_t>("expert_used_count", 0, "using experts that the model doesn't have");
  }
  model.experts = settings.size("expert_count", {}, kMaxExperts);
  model.used_experts = settings.size("expert_used_count", {}, model.experts);
  model.feed_forward = settings.size("expert_feed_forward_length", model.feed_forward);

  constexpr int64_t kSoftmax = 1;
  settings.require_off<int64_t>("expert_gating_func", kSoftmax, "gating functions other than softmax");
  settings.require_off<bool>("expert_weights_norm", true, "weights of experts that don't add up to 1");
  settings.require_off<int64_t>("expert_shared_count", 0, "shared experts");
  settings.require_off<int64_t>("expert_shared_feed_forward_length", 0, "shared experts");
  if (settings.get<double>("expert_weights_scale", 0.0) != 0) {  // 0 means none
    settings.require_off<double>("expert_weights_scale", 1, "scaled weights of experts");
  }
}

void read_rope(Settings& settings, Hyperparameters& model) {
  const int rotated = settings.size("rope.dimension_count", model.head_size, model.head_size);
  settings.check(rotated % 2 == 0, "rope.dimension_count", rotated, "it must be even");
  model.rope_pairs = rotated / 2;
  model.rope_base = settings.positive("rope.freq_base", 10000.0);

  // Older files give a factor with no type, under either key, and 0 for none.
  const auto type = settings.get<std::string>("rope.scaling.type", "linear");
  settings.check(type == "linear" || type == "none", "rope.scaling.type", fmt::format("{:?}", type),
                 "Quern supports only linear scaling");
  for (const char* key : {"rope.scale_linear", "rope.scaling.factor"}) {
    if (settings.get<double>(key, 0.0) != 0 && type == "linear") model.rope_stretch = settings.positive(key);
  }
}

}  // namespace

double Hyperparameters::rope_frequency(int pair) const {
  return RopeFrequencies(rope_pairs, rope_base, rope_stretch)(pair);
}

Hyperparameters read_hyperparameters(const Metadata& metadata, const Architecture& architecture) {
  Settings settings(metadata, architecture.name);
  Hyperparameters model;
  model.context = settings.size("context_length", {}, std::numeric_limits<int>::max());
  refuse_unsupported_features(settings, model.context);

  model.layers = settings.size("block_count");
  model.width = settings.size("embedding_length");
  model.feed_forward = settings.size("feed_forward_length");
  read_experts(settings, architecture.mixture, model);
  model.heads = settings.size("attention.head_count", {}, kMaxSize / kMaxHeadSize);
  model.kv_heads = settings.size("attention.head_count_kv", model.heads);
  settings.check(model.heads % model.kv_heads == 0, "attention.head_count_kv", model.kv_heads,
                 fmt::format("it must divide the {} query heads", model.heads));
  model.head_size = settings.size("attention.key_length", model.width / model.heads, kMaxHeadSize);
  settings.require_off<int64_t>("attention.value_length", model.head_size, "values of another length than keys");
  model.norm_epsilon = static_cast<float>(settings.positive(
      architecture.norm == NormKind::kRms ? "attention.layer_norm_rms_epsilon" : "attention.layer_norm_epsilon"));
  if (architecture.rope) read_rope(settings, model);

  // These only describe the model.
  for (const char* key :
       {"vocab_size", "tensor_data_layout", "attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon",
        "rope.scaling.original_context_length", "rope.scaling.finetuned"}) {
    settings.mark_read(key);
  }
  settings.refuse_unread();
  return model;
}

}  // namespace quern
