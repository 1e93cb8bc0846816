#pragma once

#include <memory>
#include <optional>
#include <string>

#include "backends/executor.h"

namespace quern::cuda {

// 0 without a GPU or a driver.
int device_count();
std::string device_name(int device);
// Why this device can't run Quern's kernels, or can't run this plan if one is given; nothing if it can.
std::optional<std::string> obstacle(int device, const Plan* plan = nullptr);
size_t free_memory(int device);

std::unique_ptr<Executor> compile(const Plan& plan, const ExecutorOptions& options, int device);

}  // namespace quern::cuda
