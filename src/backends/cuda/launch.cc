#include "backends/cuda/launch.h"

#include <algorithm>
#include <cstdint>
#include <mutex>

#include "backends/cuda/form.h"

namespace quern::cuda {
namespace {

// Scratch memory up to this much stays with the pool when a stream is waited for.
constexpr uint64_t kKeptBytes = uint64_t{1} << 30;

struct DeviceState {
  int multiprocessors = 0, shared_bytes = 0;
  std::once_flag has_form, has_pool;
  Form form{};
  cudaMemPool_t pool = nullptr;  // lasts as long as the process
};

DeviceState& state_of(int device) {
  static std::vector<DeviceState> states = [] {
    int count = 0;
    check(cudaGetDeviceCount(&count), "counting GPUs");
    std::vector<DeviceState> all(count);
    for (int i = 0; i < count; ++i) {
      check(cudaDeviceGetAttribute(&all[i].multiprocessors, cudaDevAttrMultiProcessorCount, i),
            "reading the GPU's size");
      check(cudaDeviceGetAttribute(&all[i].shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, i),
            "reading the GPU's size");
    }
    return all;
  }();
  return states[device];
}

// A pool of our own, since the settings of the device's default one are the caller's.
cudaMemPool_t pool_of(int device) {
  DeviceState& state = state_of(device);
  std::call_once(state.has_pool, [&] {
    const cudaMemPoolProps properties{.allocType = cudaMemAllocationTypePinned,
                                      .location = {.type = cudaMemLocationTypeDevice, .id = device}};
    uint64_t kept = kKeptBytes;
    // The first call may come while a graph is being captured.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    cudaError_t status = cudaMemPoolCreate(&state.pool, &properties);
    if (status == cudaSuccess) status = cudaMemPoolSetAttribute(state.pool, cudaMemPoolAttrReleaseThreshold, &kept);
    cudaThreadExchangeStreamCaptureMode(&mode);
    check(status, "creating a memory pool");
  });
  return state.pool;
}

}  // namespace

Launch::Launch(Device device, Stream stream)
    : device_(device.index), stream_(static_cast<cudaStream_t>(stream.handle)) {
  check(cudaGetDevice(&callers_device_), "finding the current GPU");
  if (device_ != callers_device_) check(cudaSetDevice(device_), "selecting the GPU");
}

Launch::~Launch() {
  if (device_ != callers_device_) cudaSetDevice(callers_device_);
}

int Launch::multiprocessors() const { return state_of(device_).multiprocessors; }

int Launch::shared_bytes() const {
  const int most = state_of(device_).shared_bytes;
  return is_hopper() ? most : std::min(most, kPortableSharedBytes);
}

bool Launch::is_hopper() const {
  DeviceState& state = state_of(device_);
  std::call_once(state.has_form, [&] { state.form = loaded_form(); });
  return state.form == Form::kHopper;
}

Scratch::Scratch(const Launch& launch, size_t bytes) : stream_(launch.stream()) {
  if (bytes == 0) return;
  check(cudaMallocFromPoolAsync(&memory_, bytes, pool_of(launch.device()), stream_), "allocating scratch memory");
}

Scratch::~Scratch() {
  if (memory_ != nullptr) cudaFreeAsync(memory_, stream_);
}

}  // namespace quern::cuda
