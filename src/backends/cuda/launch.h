// What a stand-alone operation needs to queue kernels on the caller's stream.
#pragma once

#include "backends/cuda/runtime.h"
#include "quern/device.h"

namespace quern::cuda {

// Keeps the device current in the calling thread while it lives.
class Launch {
 public:
  Launch(Device device, Stream stream);
  ~Launch();
  Launch(const Launch&) = delete;
  Launch& operator=(const Launch&) = delete;

  [[nodiscard]] int device() const { return device_; }
  [[nodiscard]] cudaStream_t stream() const { return stream_; }
  [[nodiscard]] int multiprocessors() const;
  // The most that a block can ask for.
  [[nodiscard]] int shared_bytes() const;

 private:
  int device_;
  int callers_device_ = 0;
  cudaStream_t stream_;
};

// Uncleared device memory for the kernels that are queued on the launch's stream while it lives. It doesn't wait for
// the device, and a graph can capture it.
class Scratch {
 public:
  Scratch(const Launch& launch, size_t bytes);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  // Aligned to 256 bytes, and null if there are none.
  template <class T = std::byte>
  [[nodiscard]] T* data() const {
    return static_cast<T*>(memory_);
  }

 private:
  void* memory_ = nullptr;
  cudaStream_t stream_;
};

}  // namespace quern::cuda
