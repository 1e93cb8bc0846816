// Architectures as data. Tensors and metadata go by GGUF's names, which all architectures share.
#pragma once

#include <optional>
#include <string_view>

#include "backends/plan.h"

namespace quern {

// Whether a mixture of experts takes the place of each feed-forward step.
enum class Mixture { kNever, kIfCounted, kAlways };

struct Architecture {
  std::string_view name;  // general.architecture
  NormKind norm = NormKind::kRms;
  std::optional<RopeLayout> rope;  // without one, positions are learned embeddings
  bool head_norms = false;         // each query and key head is normalized
  bool gated = true;
  Activation activation = Activation::kSilu;
  Mixture mixture = Mixture::kNever;
};

// Throws, listing the supported ones, if there is none of this name.
const Architecture& find_architecture(std::string_view name);

}  // namespace quern
