// How transformers spells each architecture, as data.
#pragma once

#include <span>
#include <string_view>

namespace quern {

enum class Rearrangement {
  kNone,
  kTranspose,   // the weights are stored input-major
  kPairHalves,  // a head's two halves are interleaved, if the architecture rotates adjacent pairs
  kDrop,        // a buffer that holds nothing learned
};

// Names a module, whose weight and bias follow it. A layer's number is written as {}.
struct ModuleName {
  std::string_view source;
  std::string_view gguf;
  Rearrangement rearrangement = Rearrangement::kNone;
};

// A config.json value and the GGUF key, less the architecture's prefix, that it becomes.
struct ConfigKey {
  std::string_view source;
  std::string_view gguf;
};

// A config.json value that changes the maths, and the JSON list of values that Quern implements.
struct ConfigRule {
  std::string_view source;
  std::string_view allowed;
};

struct SourceLayout {
  std::string_view model_type;  // the same as GGUF's architecture name
  std::string_view defaults;    // JSON: what transformers assumes of keys that config.json leaves out
  std::span<const ConfigKey> sizes;
  ConfigKey norm_epsilon;
  std::span<const ConfigRule> rules;
  std::string_view tensor_prefix;  // files may leave it off
  std::span<const ModuleName> modules;
};

// Throws, listing the supported ones, if there is none of this type.
const SourceLayout& find_source_layout(std::string_view model_type);

}  // namespace quern
