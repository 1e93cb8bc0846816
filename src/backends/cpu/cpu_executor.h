#pragma once

#include <memory>

#include "backends/executor.h"

namespace quern::cpu {

std::unique_ptr<Executor> compile(const Plan& plan, const ExecutorOptions& options);

}  // namespace quern::cpu
