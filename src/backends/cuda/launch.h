// What a stand-alone operation needs to queue kernels on the caller's stream.
#pragma once

#include "backends/cuda/runtime.h"
#include "quern/tensor.h"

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
  // Whether it has Hopper's form of the kernels (form.h).
  [[nodiscard]] bool is_hopper() const;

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

// Whether each row of the tensor can be loaded or stored `count` neighbours at a time, up to its last whole run.
template <class Void>
bool has_aligned_runs(const BasicTensor<Void>& tensor, int count) {
  const int last = tensor.shape.rank - 1;
  const int bytes = size_of(tensor.type);
  auto offsets = reinterpret_cast<uintptr_t>(tensor.data);
  for (int i = 0; i < last; ++i) offsets |= tensor.shape[i] > 1 ? tensor.strides[i] * bytes : 0;
  return tensor.strides[last] == 1 && offsets % (count * bytes < 16 ? count * bytes : 16) == 0;
}

}  // namespace quern::cuda
