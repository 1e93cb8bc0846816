// Times each stand-alone operation, beside the limits of its device.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "quern/device.h"

namespace quern::benchmark {

// What is empty takes the device's default.
struct Selection {
  std::vector<std::string> wanted;  // parts of names
  std::vector<int> shape;           // the rows and columns of matmul's weights
  std::vector<int> tokens;          // of products
};

// What can limit a call. Bytes of a copy are those read plus those written. A GPU has one rate for both products.
enum Limit { kCopy, kRead, kFloatMath, kQuantizedMath, kLimits };

struct Measurement {
  std::string name;
  double seconds;
  double bytes, operations;  // the least that the call must move, and add or multiply
  Limit limit;               // the one that it is nearest to
  double share;              // of that limit
};

struct Listener {
  std::function<void(Limit, double per_second)> on_peak;
  std::function<void(const Measurement&)> on_measurement;
};

// Throws if nothing is wanted.
void run(Device device, int threads, const Selection& selection, const Listener& listener);

}  // namespace quern::benchmark
