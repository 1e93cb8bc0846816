#include "cli/output_file.h"

#include <fmt/core.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "quern/error.h"

namespace quern::cli {

namespace fs = std::filesystem;

OutputFile::OutputFile(const fs::path& path) : path_(path) {
  if (!fs::exists(path) || fs::is_regular_file(path)) {
    if (fs::is_symlink(path)) path_ = fs::weakly_canonical(path);
    partial_ = fmt::format("{}.{}.partial", path_.string(), getpid());
  }
  stream_.open(partial_.empty() ? path_ : partial_, std::ios::binary);
  check();
}

OutputFile::~OutputFile() {
  std::error_code ignored;
  fs::remove(partial_, ignored);
}

void OutputFile::write(std::span<const std::byte> bytes) {
  stream_.write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
  check();
}

void OutputFile::finish() {
  stream_.close();
  check();
  if (!partial_.empty()) fs::rename(partial_, path_);
}

void OutputFile::check() const {
  if (!stream_) throw Error(fmt::format("can't write {}: {}", path_.string(), std::generic_category().message(errno)));
}

}  // namespace quern::cli
