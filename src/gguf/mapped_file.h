#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "quern/error.h"

namespace quern {

// One of a model's files, mapped read-only. Copies share the mapping.
class MappedFile {
 public:
  // Also refuses what a failed download leaves under a model file's name: nothing, a web page or a Git LFS pointer.
  explicit MappedFile(const std::filesystem::path& path);

  [[nodiscard]] std::span<const std::byte> bytes() const { return {data_.get(), size_}; }
  [[nodiscard]] std::string_view text() const { return {reinterpret_cast<const char*>(data_.get()), size_}; }
  [[nodiscard]] std::shared_ptr<const void> storage() const { return data_; }

 private:
  std::shared_ptr<const std::byte> data_;
  size_t size_ = 0;
};

// Returns read(file) for the file at `path`, and puts the path before the message of any Error.
template <class Reader>
auto read_mapped(const std::filesystem::path& path, const Reader& read) {
  try {
    return read(MappedFile(path));
  } catch (const Error& error) {
    throw Error(path.string() + ": " + error.what());
  }
}

}  // namespace quern
