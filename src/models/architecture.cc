#include "models/architecture.h"

#include <array>

#include "models/find_named.h"

namespace quern {
namespace {

constexpr std::array kArchitectures = {
    Architecture{.name = "llama", .rope = RopeLayout::kAdjacent, .mixture = Mixture::kIfCounted},
    Architecture{.name = "qwen2", .rope = RopeLayout::kHalfSplit},
    Architecture{.name = "qwen3", .rope = RopeLayout::kHalfSplit, .head_norms = true},
    Architecture{.name = "qwen3moe", .rope = RopeLayout::kHalfSplit, .head_norms = true, .mixture = Mixture::kAlways},
    Architecture{.name = "gpt2", .norm = NormKind::kLayer, .gated = false, .activation = Activation::kGelu},
};

}  // namespace

const Architecture& find_architecture(std::string_view name) {
  return find_named(kArchitectures, &Architecture::name, name, "architecture");
}

}  // namespace quern
