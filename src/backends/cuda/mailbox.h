#pragma once

#include <algorithm>
#include <tuple>
#include <utility>

#include "backends/cuda/runtime.h"
#include "backends/cuda/stage.h"

namespace quern::cuda {

// Takes a launch's small arrays to the device in one copy, or in none if they are there already.
class Mailbox {
 public:
  // Gives the arrays' copies. They last until the next call, by which the device must be done with them.
  template <class... T>
  std::tuple<const T*...> send(const Queue& queue, const std::vector<T>&... arrays) {
    const size_t bytes = (padded_bytes(arrays) + ...);
    if (bytes > capacity_) {
      capacity_ = sent_ = 0;
      host_ = allocate_pinned(2 * bytes);
      device_ = allocate_device(2 * bytes);
      capacity_ = 2 * bytes;
    }
    size_t used = 0;
    const std::tuple<const T*...> copies{append(arrays, used)...};
    if (bytes > sent_) {
      check(cudaMemcpyAsync(device_.get(), host_.get(), bytes, cudaMemcpyHostToDevice, queue.stream()),
            "sending a batch to the GPU");
      sent_ = bytes;
    }
    return copies;
  }

 private:
  template <class T>
  static size_t padded_bytes(const std::vector<T>& array) {
    return round_up(array.size() * sizeof(T), alignof(std::max_align_t));
  }

  template <class T>
  const T* append(const std::vector<T>& array, size_t& used) {
    const std::span<const std::byte> bytes = std::as_bytes(std::span(array));
    if (used + bytes.size() > sent_ || !std::equal(bytes.begin(), bytes.end(), host_.get() + used)) sent_ = 0;
    std::ranges::copy(bytes, host_.get() + used);
    return reinterpret_cast<const T*>(device_.get() + std::exchange(used, used + padded_bytes(array)));
  }

  PinnedMemory host_;
  DeviceMemory device_;
  size_t capacity_ = 0;
  size_t sent_ = 0;  // how far the device's bytes equal the host's
};

}  // namespace quern::cuda
