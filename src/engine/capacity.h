// How large a KV cache is, whether it fits, and the start of an engine that has one.
#pragma once

#include <memory>

#include "backends/devices.h"
#include "engine/engine.h"
#include "models/load.h"

namespace quern {

struct Capacity {
  int sequences = 1;
  int64_t context = 0;  // of each
  CacheType cache_type = CacheType::kF16;

  [[nodiscard]] int64_t pages() const { return sequences * pages_for(context); }
};

size_t kv_bytes(const Plan& plan, Capacity capacity);

// As much of the preferred context as the model was trained for and the device has room for beside the weights.
int fitting_context(const PlannedModel& model, Device device, int preferred, CacheType cache_type = CacheType::kF16);

// Compiles the plan with a KV cache of just this capacity. Throws first if the model or the device can't provide it.
std::unique_ptr<Engine> start_engine(const Plan& plan, Device device, Capacity capacity, int threads);

}  // namespace quern
