#pragma once

#include <memory>

#include "backends/cpu/free_memory.h"
#include "backends/cpu/targets.h"
#include "backends/executor.h"

namespace quern::cpu {

// Matrices that don't fit in `memory` beside the KV cache are read from the plan's storage at each use.
std::unique_ptr<Executor> compile(const Plan& plan, const ExecutorOptions& options, Target target = chosen_target(),
                                  size_t memory = free_memory());

}  // namespace quern::cpu
