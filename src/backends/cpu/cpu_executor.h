#pragma once

#include <memory>

#include "backends/cpu/targets.h"
#include "backends/executor.h"

namespace quern::cpu {

std::unique_ptr<Executor> compile(const Plan& plan, const ExecutorOptions& options, Target target = chosen_target());

}  // namespace quern::cpu
