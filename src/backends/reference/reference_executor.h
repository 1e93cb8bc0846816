#pragma once

#include <memory>

#include "backends/executor.h"

namespace quern::reference {

// Runs a plan in scalar double precision, with an unrounded cache. It judges the other backends.
std::unique_ptr<Executor> compile(const Plan& plan, const ExecutorOptions& options);

}  // namespace quern::reference
