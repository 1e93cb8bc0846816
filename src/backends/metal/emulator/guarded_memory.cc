#include "backends/metal/emulator/guarded_memory.h"

#include <fmt/core.h>
#include <sys/mman.h>

#include <cstring>

#include "quern/error.h"

namespace quern::metal {
namespace {

constexpr size_t kPage = 4096, kGuardBytes = 1 << 20;

}  // namespace

GuardedMemory::GuardedMemory(size_t bytes) : page_bytes_((bytes + kPage - 1) / kPage * kPage) {
  void* start = mmap(nullptr, page_bytes_ + 2 * kGuardBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start != MAP_FAILED) {
    first_page_ = static_cast<std::byte*>(start) + kGuardBytes;
    if (mprotect(first_page_, page_bytes_, PROT_READ | PROT_WRITE) == 0) return;
    munmap(start, page_bytes_ + 2 * kGuardBytes);
  }
  throw Error(fmt::format("out of memory: can't allocate {} MiB", bytes >> 20));
}

GuardedMemory::~GuardedMemory() { munmap(first_page_ - kGuardBytes, page_bytes_ + 2 * kGuardBytes); }

void GuardedMemory::poison() const { std::memset(first_page_, 0xff, page_bytes_); }

}  // namespace quern::metal
