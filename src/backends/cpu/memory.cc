#include "backends/cpu/memory.h"

#include <fmt/core.h>
#include <sys/mman.h>

#include <algorithm>
#include <fstream>
#include <sstream>
#include <string>

#include "backends/cpu/layout.h"
#include "quern/error.h"

namespace quern::cpu {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;

}  // namespace

void Buffer::allocate(size_t count, size_t element_bytes) {
  memory_.reset();
  size_ = 0;
  void* memory = nullptr;
  size_t bytes = 0;
  if (__builtin_mul_overflow(count, element_bytes, &bytes) ||
      posix_memalign(&memory, bytes >= kHugePage ? kHugePage : kCacheLine, bytes) != 0) {
    throw Error(fmt::format("out of memory: can't allocate {} MiB", (count >> 20) * element_bytes));
  }
#ifdef MADV_HUGEPAGE
  if (bytes >= kHugePage) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  memory_.reset(memory);
  size_ = bytes;
}

MappedFiles::MappedFiles() {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    Range range{};
    char dash = 0;
    std::string access, offset, device, inode;
    std::istringstream(line) >> std::hex >> range.begin >> dash >> range.end >> access >> offset >> device >> inode;
    if (access.starts_with("r-") && inode != "0") ranges_.push_back(range);
  }
}

void MappedFiles::release(std::span<const std::byte> bytes) const {
  const auto begin = reinterpret_cast<uintptr_t>(bytes.data());
  const auto holds_bytes = [&](Range range) { return range.begin <= begin && begin + bytes.size() <= range.end; };
  const auto file = std::find_if(ranges_.begin(), ranges_.end(), holds_bytes);
  if (file == ranges_.end() || bytes.empty()) return;
  const size_t lead = begin - std::max(begin / kHugePage * kHugePage, file->begin);
  const uintptr_t end = std::min(round_up(begin + bytes.size(), kHugePage), file->end);
  madvise(const_cast<std::byte*>(bytes.data()) - lead, lead + (end - begin), MADV_DONTNEED);
}

}  // namespace quern::cpu
