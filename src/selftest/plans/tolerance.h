// How far a backend's logits may lie from the reference's.
#pragma once

#include "backends/devices.h"
#include "selftest/noise.h"

namespace quern::test {

// The deviation that a device's roundings give the logits of a random plan, relative to their root mean square.
// Roundings are independent, so their variances add, each weighted by how much its step magnifies it.
double rounding_noise(const Plan& plan, Device device, CacheType cache_type = CacheType::kF16);

}  // namespace quern::test
