#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace quern {

// The reference is scalar, in double precision, and works on host memory. The emulator runs Metal's kernels on the
// CPU, for tests.
enum class DeviceKind { kCpu, kCuda, kReference, kMetal, kMetalEmulator };

struct Device {
  DeviceKind kind = DeviceKind::kCpu;
  int index = 0;  // among the GPUs

  bool operator==(const Device&) const = default;
};

constexpr bool is_metal(Device device) {
  return device.kind == DeviceKind::kMetal || device.kind == DeviceKind::kMetalEmulator;
}
// Whether it has memory of its own, and queues work. The emulator counts.
constexpr bool is_gpu(Device device) { return device.kind == DeviceKind::kCuda || is_metal(device); }

// Reads `auto`, which gives nothing, `cpu`, `cuda[:N]`, `metal`, `metal-emulator` or `reference`. Throws on any other
// name.
std::optional<Device> parse_device(std::string_view name);
// The name that parse_device reads, such as "cuda:0".
std::string to_string(Device device);

// Where an operation's work goes. On a GPU the call returns once the work is queued, and never waits for the device.
// On the CPU it returns when the work is done.
struct Stream {
  void* handle = nullptr;  // a cudaStream_t, or an id<MTLCommandQueue>; null for the default
  int threads = 0;         // for the CPU; 0 picks
};

}  // namespace quern
