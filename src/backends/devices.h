// The devices of this machine, and the way from one of them to its backend.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "backends/executor.h"
#include "quern/device.h"

namespace quern {

// For people, such as "cuda:0 (NVIDIA H100)".
std::string describe(Device device);

// Why this device can't run Quern, or can't run this plan if one is given; nothing if it can.
std::optional<std::string> obstacle(Device device, const Plan* plan = nullptr);
// Bytes that the device can still allocate.
size_t free_memory(Device device);
// The size of a plan's matrices, counting tied ones once.
size_t weight_bytes(const Plan& plan);

struct DeviceChoice {
  Device device;
  std::string passed_over;  // why no GPU was taken, if the machine has one; otherwise empty
};

// The first of these GPUs that can run the plan and hold its weights, or else the CPU. Metal must also pass a short
// self-check. Without a plan, it is for stand-alone operations.
DeviceChoice choose_among(std::span<const Device> gpus, const Plan* plan);
// The wanted device, or an error that names its obstacle. With none wanted, a choice among the machine's GPUs.
DeviceChoice choose_device(std::optional<Device> wanted, const Plan& plan);
// The same for stand-alone operations.
DeviceChoice choose_device(std::optional<Device> wanted);

// Throws if the device has an obstacle.
std::unique_ptr<Executor> compile(const Plan& plan, const ExecutorOptions& options, Device device);

}  // namespace quern
