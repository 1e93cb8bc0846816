#pragma once

#include <cstddef>
#include <filesystem>
#include <fstream>
#include <span>

namespace quern::cli {

// A file that appears under its name only once it is whole. Devices and pipes are written directly.
class OutputFile {
 public:
  explicit OutputFile(const std::filesystem::path& path);
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  void write(std::span<const std::byte> bytes);
  void finish();

 private:
  void check() const;

  std::filesystem::path path_;
  std::filesystem::path partial_;  // empty when writing directly
  std::ofstream stream_;
};

}  // namespace quern::cli
