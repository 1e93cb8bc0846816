#include "models/architecture.h"

#include <fmt/core.h>
#include <fmt/ranges.h>

#include <array>

#include "quern/error.h"

namespace quern {
namespace {

constexpr std::array kArchitectures = {
    Architecture{.name = "llama", .rope = RopeLayout::kAdjacent},
    Architecture{.name = "qwen2", .rope = RopeLayout::kHalfSplit},
    Architecture{.name = "qwen3", .rope = RopeLayout::kHalfSplit, .head_norms = true},
    Architecture{.name = "gpt2", .norm = NormKind::kLayer, .gated = false, .activation = Activation::kGelu},
};

}  // namespace

const Architecture& find_architecture(std::string_view name) {
  std::vector<std::string_view> supported;
  for (const Architecture& architecture : kArchitectures) {
    if (architecture.name == name) return architecture;
    supported.push_back(architecture.name);
  }
  throw Error(
      fmt::format("architecture {:?} is not supported; the supported ones are {}", name, fmt::join(supported, ", ")));
}

}  // namespace quern
