// The Metal backend, on an Apple GPU or on the emulator.
#pragma once

#include <optional>
#include <string>

#include "backends/executor.h"
#include "backends/metal/gpu.h"
#include "backends/operations.h"
#include "backends/workbench.h"

namespace quern::metal {

// Whether this build is for a Mac.
bool has_apple_backend();
// Why there is no such GPU, or why it can't run the plan if one is given.
std::optional<std::string> obstacle(Device device, const Plan* plan);
// Opens it on the first call. Throws if it has an obstacle.
Gpu& gpu_of(Device device);

Operations operations_of(Device device);
std::unique_ptr<Workbench> open_workbench(Gpu& gpu);
std::unique_ptr<Executor> compile(const Plan& plan, const ExecutorOptions& options, Gpu& gpu);

// Runs each kind of step, and the first rows of each of the plan's formats, beside the reference. Tells what was wrong.
std::optional<std::string> self_check(Gpu& gpu, const Plan* plan);

}  // namespace quern::metal
