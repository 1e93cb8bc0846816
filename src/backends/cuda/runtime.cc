#include "backends/cuda/runtime.h"

#include <fmt/core.h>

#include "backends/cuda/launch.h"
#include "quern/error.h"

namespace quern::cuda {

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report this failure as its own
  throw Error(fmt::format("CUDA failed while {}: {}", doing, cudaGetErrorString(status)));
}

DeviceMemory allocate_device(size_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes), fmt::format("allocating {} MiB of GPU memory", (bytes >> 20) + 1).c_str());
  return DeviceMemory(static_cast<std::byte*>(memory));
}

PinnedMemory allocate_pinned(size_t bytes) {
  void* memory = nullptr;
  check(cudaMallocHost(&memory, bytes), "allocating pinned host memory");
  return PinnedMemory(static_cast<std::byte*>(memory));
}

Queue::Queue(int device) : device_(device) {
  const Launch current({DeviceKind::kCuda, device}, {});
  multiprocessors_ = current.multiprocessors();
  shared_bytes_ = current.shared_bytes();
  is_hopper_ = current.is_hopper();
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  stream_.reset(stream);
}

void Queue::wait() const { check(cudaStreamSynchronize(stream()), "running kernels"); }

Mark::Mark() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
  event_.reset(event);
}

void Mark::set(const Queue& queue) { check(cudaEventRecord(event_.get(), queue.stream()), "recording an event"); }
void Mark::wait() const { check(cudaEventSynchronize(event_.get()), "running kernels"); }

std::byte* Arena::zero_bytes(size_t bytes) {
  std::byte* memory = allocations_.emplace_back(allocate_device(bytes)).get();
  check(cudaMemsetAsync(memory, 0, bytes, stream_), "clearing GPU memory");
  bytes_ += bytes;
  return memory;
}

}  // namespace quern::cuda
