#pragma once

#include <filesystem>
#include <vector>

#include "gguf/metadata.h"
#include "models/huggingface/layout.h"
#include "models/hyperparameters.h"

namespace quern {

struct SourceConfig {
  const SourceLayout* layout = nullptr;
  Metadata metadata;
  Hyperparameters model;
  int64_t vocabulary = 0;
  bool tied_embeddings = false;
  std::vector<float> rope_factors;  // what GGUF keeps in rope_freqs.weight; empty for none
};

// Reads config.json. Throws, naming the key, if it asks for anything that Quern would otherwise ignore.
SourceConfig read_config(const std::filesystem::path& path);

}  // namespace quern
