#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "formats/formats.h"
#include "models/huggingface/repository.h"

namespace quern {

struct SafeTensor {
  std::string type;                 // as the file spells it
  std::optional<Format> format;     // set for F32, F16 and BF16, and then `data` is exactly the shape's size
  std::vector<int64_t> shape;       // the row length last
  std::span<const std::byte> data;  // not aligned
  std::shared_ptr<const void> storage;
};

using SafeTensors = std::map<std::string, SafeTensor>;

// Maps a model's weights, from one file or from the shards that its index lists.
SafeTensors read_safetensors(Repository& repository);

}  // namespace quern
