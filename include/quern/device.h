#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace quern {

// The reference is scalar, in double precision, and works on host memory.
enum class DeviceKind { kCpu, kCuda, kReference };

struct Device {
  DeviceKind kind = DeviceKind::kCpu;
  int index = 0;  // among the GPUs

  bool operator==(const Device&) const = default;
};

// Reads `auto`, which gives nothing, `cpu`, `cuda[:N]` or `reference`. Throws on any other name.
std::optional<Device> parse_device(std::string_view name);
// The name that parse_device reads, such as "cuda:0".
std::string to_string(Device device);

// Where an operation's work goes. On a GPU the call returns once the work is queued, and never waits for the device.
// On the CPU it returns when the work is done.
struct Stream {
  void* handle = nullptr;  // a cudaStream_t
  int threads = 0;         // for the CPU; 0 picks
};

}  // namespace quern
