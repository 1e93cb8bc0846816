#include "models/huggingface/config.h"

#include <fmt/core.h>

#include <algorithm>
#include <numbers>

#include "models/huggingface/json.h"

namespace quern {
namespace {

constexpr int64_t kMaxVocabulary = 1 << 22;

std::optional<int64_t> find_size(const Json& config, const std::string& key) {
  const Json& value = member(config, key);
  if (value.is_null()) return std::nullopt;
  if (!value.is_number_unsigned() || value.get<uint64_t>() > std::numeric_limits<int>::max()) {
    throw Error(fmt::format("{} is {:.80}, which is not a size", key, value.dump()));
  }
  return value.get<int64_t>();
}

void check_rule(const Json& config, const ConfigRule& rule) {
  const Json& value = member(config, std::string(rule.source));
  const Json allowed = Json::parse(rule.allowed);
  if (!value.is_null() && std::find(allowed.begin(), allowed.end(), value) == allowed.end()) {
    throw Error(fmt::format("{} is {:.80}, but Quern supports only {}", rule.source, value.dump(), rule.allowed));
  }
}

// Layers from max_window_layers on slide, unless layer_types says which do.
bool slides(const Json& config, const Hyperparameters& model) {
  if (find_size(config, "sliding_window").value_or(model.context) >= model.context) return false;
  if (const Json& types = member(config, "layer_types"); !types.is_null()) {
    return std::ranges::any_of(types, [](const Json& type) { return type != "full_attention"; });
  }
  return member(config, "use_sliding_window") == true &&
         find_size(config, "max_window_layers").value_or(28) < model.layers;
}

// transformers 5 gathers in rope_parameters what version 4 has in rope_theta and rope_scaling.
Json rope_parameters(const Json& config) {
  Json rope = {{"rope_theta", config.value("rope_theta", 10000.0)}};
  for (const char* key : {"rope_parameters", "rope_scaling"}) {
    if (!member(config, key).is_null()) rope.update(config.at(key));
  }
  rope["rope_type"] = rope.value("rope_type", rope.value("type", "default"));
  check_rule(rope, {"rope_type", R"(["default", "linear", "llama3"])"});
  check_rule(rope, {"partial_rotary_factor", "[1]"});
  return rope;
}

// Llama 3 slows a pair by `factor` if it turns fewer than low_freq_factor times over the original context, leaves it
// alone above high_freq_factor turns, and blends the two speeds in between.
std::vector<float> llama3_factors(const Json& rope, const Hyperparameters& model) {
  const auto factor = rope.at("factor").get<double>();
  const auto low = rope.at("low_freq_factor").get<double>();
  const auto high = rope.at("high_freq_factor").get<double>();
  const auto context = rope.at("original_max_position_embeddings").get<double>();
  std::vector<float> factors;
  for (int pair = 0; pair < model.rope_pairs; ++pair) {
    const double turns = context * model.rope_frequency(pair) / (2 * std::numbers::pi);
    const double unscaled = turns <= low ? 0 : std::min((turns - low) / (high - low), 1.0);
    factors.push_back(static_cast<float>(1 / std::lerp(1 / factor, 1.0, unscaled)));
  }
  return factors;
}

SourceConfig convert(const Json& given) {
  for (const char* key : {"num_experts", "num_local_experts"}) {
    if (find_size(given, key).value_or(0) > 0) {
      throw Error(fmt::format("{} is set, but Quern reads mixtures of experts only from GGUF files", key));
    }
  }
  const SourceLayout& layout = find_source_layout(given.at("model_type").get<std::string>());
  const Architecture& architecture = find_architecture(layout.model_type);
  Json config = Json::parse(layout.defaults);
  config.update(given);
  if (!member(config, "quantization_config").is_null()) {
    throw Error("quantization_config is set, but Quern reads only unquantized safetensors");
  }
  for (const ConfigRule& rule : layout.rules) check_rule(config, rule);

  SourceConfig result{.layout = &layout,
                      .vocabulary = find_size(config, "vocab_size").value_or(0),
                      .tied_embeddings = config.value("tie_word_embeddings", false)};
  if (result.vocabulary < 1 || result.vocabulary > kMaxVocabulary) {
    throw Error(fmt::format("vocab_size must be from 1 to {}", kMaxVocabulary));
  }
  Metadata& metadata = result.metadata;
  const auto key = [&](std::string_view name) { return fmt::format("{}.{}", architecture.name, name); };
  metadata.set("general.architecture", std::string(architecture.name));
  for (const auto& [source, gguf] : layout.sizes) {
    if (const auto size = find_size(config, std::string(source))) metadata.set(key(gguf), *size);
  }
  if (!architecture.gated && !metadata.entries().contains(key("feed_forward_length"))) {
    metadata.set(key("feed_forward_length"), 4 * metadata.get<int64_t>(key("embedding_length")));
  }
  metadata.set(key(layout.norm_epsilon.gguf), config.at(layout.norm_epsilon.source).get<double>());
  // The tokenizer's own files override these.
  for (const char* name : {"bos_token_id", "eos_token_id"}) {
    const Json& ids = member(config, name);
    const Json& id = ids.is_array() && !ids.empty() ? ids.front() : ids;
    if (id.is_number_unsigned() && id < result.vocabulary)
      metadata.set(fmt::format("tokenizer.ggml.{}", name), id.get<int64_t>());
  }

  const Json rope = architecture.rope ? rope_parameters(config) : Json();
  if (architecture.rope) metadata.set(key("rope.freq_base"), rope.at("rope_theta").get<double>());
  if (member(rope, "rope_type") == "linear") {
    metadata.set(key("rope.scaling.type"), std::string("linear"));
    metadata.set(key("rope.scaling.factor"), rope.at("factor").get<double>());
  }
  result.model = read_hyperparameters(metadata, architecture);
  if (member(rope, "rope_type") == "llama3") result.rope_factors = llama3_factors(rope, result.model);
  if (slides(config, result.model)) throw Error("sliding_window is in use, which Quern doesn't support");
  return result;
}

}  // namespace

SourceConfig read_config(const std::filesystem::path& path) { return read_json(path, convert); }

}  // namespace quern
