#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "backends/executor.h"

namespace quern::cpu {

// The instruction sets that have kernels and that this processor runs, fastest first.
std::vector<std::string_view> instruction_sets();

// Uses the fastest instruction set, or the one that the environment variable QUERN_CPU_TARGET names.
std::unique_ptr<Executor> compile(const Plan& plan, const ExecutorOptions& options);

// Throws if the set isn't one of instruction_sets().
std::unique_ptr<Executor> compile(const Plan& plan, const ExecutorOptions& options, std::string_view instruction_set);

}  // namespace quern::cpu
