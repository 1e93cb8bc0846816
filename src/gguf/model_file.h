#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "formats/formats.h"
#include "gguf/metadata.h"

namespace quern {

struct StoredTensor {
  Format format{};
  std::vector<int64_t> shape;       // in GGUF's order: the row length first
  std::span<const std::byte> data;  // exactly the shape's blocks, aligned as the format's struct is
};

// A model under GGUF's names, wherever it came from. A vocabulary-only file has no tensors.
struct ModelFile {
  Metadata metadata;
  std::map<std::string, StoredTensor, std::less<>> tensors;
  std::shared_ptr<const void> storage;  // keeps the tensors' data alive
};

// Maps a GGUF v2 or v3 file of any architecture, with the other shards if it is one of a split model. Throws, naming
// the cause, if it is damaged or unsupported.
ModelFile read_gguf(const std::filesystem::path& path);

}  // namespace quern
