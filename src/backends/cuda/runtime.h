// Owning wrappers over the CUDA runtime, which turn its failures into quern::Error.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

namespace quern::cuda {

void check(cudaError_t status, const char* doing);

struct FreeDevice {
  void operator()(void* memory) const { cudaFree(memory); }
};
struct FreeHost {
  void operator()(void* memory) const { cudaFreeHost(memory); }
};
using DeviceMemory = std::unique_ptr<std::byte, FreeDevice>;
using PinnedMemory = std::unique_ptr<std::byte, FreeHost>;

DeviceMemory allocate_device(size_t bytes);
// The device can address it too.
PinnedMemory allocate_pinned(size_t bytes);

// One device, and the stream that all of an executor's work goes on.
class Queue {
 public:
  explicit Queue(int device);

  void wait() const;

  [[nodiscard]] int device() const { return device_; }
  [[nodiscard]] cudaStream_t stream() const { return stream_.get(); }
  [[nodiscard]] int multiprocessors() const { return multiprocessors_; }
  [[nodiscard]] int shared_bytes() const { return shared_bytes_; }
  [[nodiscard]] bool is_hopper() const { return is_hopper_; }

 private:
  int device_;
  int multiprocessors_ = 0;
  int shared_bytes_ = 0;
  bool is_hopper_ = false;
  std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)> stream_{nullptr, cudaStreamDestroy};
};

// A point in a queue's work, which the host can wait for without waiting for what is queued afterwards.
class Mark {
 public:
  Mark();

  void set(const Queue& queue);
  void wait() const;

 private:
  std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)> event_{nullptr, cudaEventDestroy};
};

// Device allocations that are freed together.
class Arena {
 public:
  explicit Arena(cudaStream_t stream) : stream_(stream) {}

  // That fills new allocations.
  [[nodiscard]] cudaStream_t stream() const { return stream_; }
  [[nodiscard]] size_t bytes() const { return bytes_; }

  template <class T>
  T* zeros(size_t count) {
    return reinterpret_cast<T*>(zero_bytes(count * sizeof(T)));
  }

  // A copy of `values`, followed by zeros up to `count` elements. Null if there are no values.
  template <class T>
  const T* upload(const std::vector<T>& values, size_t count = 0) {
    if (values.empty()) return nullptr;
    T* copy = zeros<T>(std::max(count, values.size()));
    check(cudaMemcpyAsync(copy, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice, stream_),
          "copying to the GPU");
    return copy;
  }

 private:
  std::byte* zero_bytes(size_t bytes);

  cudaStream_t stream_;
  std::vector<DeviceMemory> allocations_;
  size_t bytes_ = 0;
};

}  // namespace quern::cuda
