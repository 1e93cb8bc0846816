#include "gguf/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <system_error>

namespace quern {
namespace {

[[noreturn]] void throw_errno() { throw Error(std::generic_category().message(errno)); }

class Descriptor {
 public:
  // O_NONBLOCK, or opening a named pipe would wait for a writer.
  explicit Descriptor(const char* path) : number_(open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    if (number_ < 0) throw_errno();
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close(number_); }

  [[nodiscard]] int number() const { return number_; }

 private:
  int number_;
};

void refuse_placeholder(std::string_view contents) {
  std::string start(contents.substr(0, 256));
  start.erase(0, start.find_first_not_of(" \t\r\n"));
  std::ranges::transform(start, start.begin(), [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  if (start.starts_with("version https://git-lfs")) {
    throw Error("this is a Git LFS pointer, not the file itself; run `git lfs pull`");
  }
  if (start.starts_with("<!doctype html") || start.starts_with("<html")) {
    throw Error("this is an HTML page, not the file itself; download it from its direct link");
  }
}

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) {
  const Descriptor file(path.c_str());
  struct stat status {};
  if (fstat(file.number(), &status) != 0) throw_errno();
  if (!S_ISREG(status.st_mode)) throw Error("not a regular file");
  if (status.st_size == 0) throw Error("the file is empty");

  size_ = static_cast<size_t>(status.st_size);
  void* start = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.number(), 0);
  if (start == MAP_FAILED) throw_errno();
  data_.reset(static_cast<std::byte*>(start), [size = size_](std::byte* mapping) { munmap(mapping, size); });
  refuse_placeholder(text());
}

}  // namespace quern
