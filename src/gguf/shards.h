// Models that are split into files named STEM-00001-of-00003.gguf and so on.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "gguf/model_file.h"

namespace quern {

struct ShardName {
  std::string stem;
  int number = 1;  // from 1
  int count = 1;

  // Nothing if `path` isn't named like a shard.
  static std::optional<ShardName> parse(std::string_view path);
  // The paths of all the model's shards, in order.
  [[nodiscard]] std::vector<std::string> siblings() const;
};

// Reads the file at `path`, and if it is a shard, the others too. The metadata is that of the first.
ModelFile join_shards(const std::filesystem::path& path, ModelFile (*read)(const std::filesystem::path&));

}  // namespace quern
