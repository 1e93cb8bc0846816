#pragma once

#include <string>

#include "backends/cuda/runtime.h"
#include "backends/cuda/stage.h"

namespace quern::cuda {

// Writes what the decode kernel noted (DecodeKernel::record_timeline) as CSV: stage, kind, block and the moments.
void write_timeline(const std::string& path, const uint64_t* timeline, const std::vector<Stage>& stages, int blocks);

}  // namespace quern::cuda
