// The conformance suite, which holds a device to the reference.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "quern/device.h"

namespace quern::test {

struct Settings {
  Device device;
  std::vector<std::string> wanted, unwanted;  // parts of tests' names; with none wanted, all are
  uint64_t seed = 0;
  std::optional<int> cases;  // of each test that has many, in place of its own number
};

// Runs once in a process, and reports as it goes. Tells whether nothing failed. Throws if no test is wanted.
bool run_suite(const Settings& settings, const std::function<void(std::string_view)>& print);

// Those of the run in progress.
const Settings& settings();

}  // namespace quern::test
