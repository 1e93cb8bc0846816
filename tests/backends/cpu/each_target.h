#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <string>

#include "backends/cpu/targets.h"

namespace quern::test {

// A test that runs once for each instruction set, and is skipped where the processor lacks it.
class OnEachTarget : public testing::TestWithParam<std::string> {
 public:
  static auto all() { return testing::Values<std::string>("avx512-vnni", "avx512", "avx2", "neon-dot", "portable"); }

  static std::string label(const testing::TestParamInfo<std::string>& info) {
    std::string name = info.param;
    std::replace(name.begin(), name.end(), '-', '_');
    return name;
  }

 protected:
  void SetUp() override {
    const std::vector targets = cpu::supported_targets();
    if (std::ranges::count(targets, GetParam(), cpu::name_of) == 0) {
      GTEST_SKIP() << "this processor doesn't run " << GetParam();
    }
  }

  static cpu::Target target() { return cpu::target_named(GetParam()); }
};

}  // namespace quern::test
