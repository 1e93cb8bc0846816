#pragma once

#include <filesystem>
#include <optional>

#include "models/huggingface/http.h"

namespace quern {

// What the hub says of a file's bytes.
struct Promised {
  std::optional<uint64_t> size;
  // The SHA-256 of a large file, or Git's SHA-1 of a small one. A tag of another form is no checksum.
  std::string tag;
};

// `total` is 0 if unknown.
using ByteProgress = std::function<void(uint64_t done, uint64_t total)>;

// Completes the file at `path`, keeping what an earlier call left there, and takes up a broken connection again for as
// long as that brings more. Returns once the promised bytes are on disk. Otherwise it throws, and removes wrong ones.
void resume_download(const HttpRequest& request, const Promised& promised, const std::filesystem::path& path,
                     const ByteProgress& progress);

}  // namespace quern
