// How far a backend's logits may lie from the reference's.
#pragma once

#include "backends/devices.h"

namespace quern::test {

// The root mean square of the relative error of rounding to F16, at its worst.
constexpr double kHalfNoise = 0x1p-11 / 1.732;

// The deviation that a device's roundings give the logits of a random plan, relative to their root mean square.
// Roundings are independent, so their variances add, each weighted by how much its step magnifies it.
double rounding_noise(const Plan& plan, Device device);

}  // namespace quern::test
