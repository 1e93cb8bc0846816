#include "backends/metal/gpu.h"

#include <fmt/core.h>

#include <algorithm>

#include "quern/error.h"

namespace quern::metal {

std::shared_ptr<std::byte> Gpu::allocate(size_t bytes) {
  constexpr size_t kAlignment = 16, kMost = size_t{1} << 56;
  if (bytes > kMost) throw Error(fmt::format("out of memory: can't allocate {} MiB", bytes >> 20));
  std::shared_ptr buffer = new_buffer(std::max((bytes + kAlignment - 1) / kAlignment * kAlignment, kAlignment));
  std::shared_ptr<std::byte> memory(buffer->data, [this](std::byte* data) {
    const std::lock_guard lock(mutex_);
    allocations_.erase(data);
  });
  const std::lock_guard lock(mutex_);
  allocations_[memory.get()] = std::move(buffer);
  return memory;
}

std::shared_ptr<const Buffer> Gpu::buffer_with(const std::byte* first, size_t bytes) const {
  const std::lock_guard lock(mutex_);
  const auto later = allocations_.upper_bound(first);
  if (later == allocations_.begin()) return nullptr;
  const std::shared_ptr<const Buffer>& buffer = std::prev(later)->second;
  const size_t offset = reinterpret_cast<uintptr_t>(first) - reinterpret_cast<uintptr_t>(buffer->data);
  return offset <= buffer->bytes && bytes <= buffer->bytes - offset ? buffer : nullptr;
}

}  // namespace quern::metal
