#include "backends/devices.h"

#include <gmock/gmock.h>

#include "quern/error.h"
#include "selftest/random_plan.h"

namespace quern::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr Device kCpu{DeviceKind::kCpu};
constexpr Device kFirstGpu{DeviceKind::kCuda, 0};

Plan plan_of(const PlanShape& shape) {
  RandomWeights random(7);
  return random_plan(shape, random);
}

TEST(Devices, NamesRoundTrip) {
  for (const char* name : {"cpu", "cuda:0", "cuda:12", "metal", "metal-emulator", "reference"})
    EXPECT_EQ(to_string(parse_device(name).value()), name);
  EXPECT_EQ(parse_device("cuda"), kFirstGpu);
  EXPECT_EQ(parse_device("auto"), std::nullopt);
}

TEST(Devices, OtherNamesAreRefused) {
  for (const char* name : {"", "gpu", "cpu:0", "cuda:", "cuda:-1", "cuda:1x", "cuda0", "cuda:99999999999"}) {
    EXPECT_THAT([&] { parse_device(name); }, ThrowsMessage<Error>(HasSubstr("unknown device"))) << name;
  }
}

TEST(Devices, AutoTakesAUsableGpuOrElseTheCpu) {
  EXPECT_EQ(choose_device(std::nullopt, plan_of({})).device, obstacle(kFirstGpu) ? kCpu : kFirstGpu);
}

TEST(Devices, AWantedDeviceIsTakenOrRefused) {
  const Plan plan = plan_of({});
  const Device absent{DeviceKind::kCuda, 999};
  EXPECT_EQ(choose_device(kCpu, plan).device, kCpu);
  EXPECT_THAT([&] { choose_device(absent, plan); }, ThrowsMessage<Error>(HasSubstr("cuda:999")));
  EXPECT_THAT([&] { compile(plan, {.kv_pages = 1}, absent); }, ThrowsMessage<Error>(HasSubstr("cuda:999")));
}

TEST(Devices, TheHostHasFreeMemory) { EXPECT_GT(free_memory(kCpu), 1U << 20); }

TEST(Devices, TiedWeightsCountOnce) {
  const size_t embedding = sizeof(F16) * 301 * 256;
  const size_t layer = sizeof(F16) * 256 * (256 + 128 + 128 + 256 + 3 * 512);
  EXPECT_EQ(weight_bytes(plan_of({})), 2 * embedding + layer);
  EXPECT_EQ(weight_bytes(plan_of({.tied = true})), embedding + layer);
}

}  // namespace
}  // namespace quern::test
