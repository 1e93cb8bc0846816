#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <string>

#include "backends/cpu/kernels.h"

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
    for (const cpu::Kernels* kernels : cpu::supported_kernels()) {
      if (kernels->name == GetParam()) kernels_ = kernels;
    }
    if (kernels_ == nullptr) GTEST_SKIP() << "this processor doesn't run " << GetParam();
  }

  const cpu::Kernels* kernels_ = nullptr;
};

}  // namespace quern::test
