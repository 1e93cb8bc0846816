#include "selftest/operations/rig.h"

#include <fmt/core.h>

#include "backends/devices.h"
#include "quern/error.h"

namespace quern::test {

void Rig::require_memory(size_t bytes) const {
  const size_t needed = bytes + bytes / 2, available = free_memory(device_);
  if (needed > available) throw Skipped(fmt::format("it needs {} MiB, and {} are free", needed >> 20, available >> 20));
}

Workbench::Memory Rig::allocate_or_skip(size_t bytes) const {
  require_memory(bytes);
  try {
    return workbench_->allocate(bytes);
  } catch (const Error& error) {  // another process came first
    throw Skipped(error.what());
  }
}

std::byte* Rig::expanse() {
  if (!expanse_) expanse_ = allocate_or_skip(kFar + kRoomAfterFar);
  return expanse_.get();
}

}  // namespace quern::test
