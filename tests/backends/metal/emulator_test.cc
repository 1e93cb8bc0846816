// The emulator catches the faults that a GPU might hide.
#include "backends/metal/emulator/emulator.h"

#include <gmock/gmock.h>

#include <cmath>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <numeric>

#include "backends/metal/backend.h"
#include "backends/metal/rows.h"
#include "quern/error.h"
#include "selftest/random_plan.h"

namespace quern::metal {

EntryPoints faulty_entry_points();

namespace {

using testing::Each;
using testing::HasSubstr;
using testing::IsNan;
using testing::ThrowsMessage;

class Faults : public testing::Test {
 protected:
  static constexpr int kThreads = 64;

  std::vector<float> run(const char* kernel, Grid grid = {1, kThreads, kThreads * sizeof(float)},
                         std::vector<float> numbers = std::vector<float>(kThreads)) {
    const size_t bytes = numbers.size() * sizeof(float);
    const std::shared_ptr memory = emulator_.allocate(bytes);
    std::memcpy(memory.get(), numbers.data(), bytes);
    Encoder encoder(emulator_);
    encoder.dispatch({kernel}, msl::Walk{.out = {encoder.address(memory.get(), bytes)}}, grid);
    encoder.submit();
    std::memcpy(numbers.data(), memory.get(), bytes);
    return numbers;
  }

  void expect_caught(const char* message, const char* kernel, Grid grid = {1, kThreads, kThreads * sizeof(float)}) {
    EXPECT_THAT([&] { run(kernel, grid); }, ThrowsMessage<Error>(HasSubstr(message)));
  }

  Emulator emulator_{faulty_entry_points()};
};

TEST_F(Faults, AReadPastABufferIsCaught) {
  expect_caught("read_ahead_any: thread 63 touched memory out of bounds", "read_ahead");
  EXPECT_THAT(run("read_ahead", {1, kThreads}, std::vector<float>(kThreads + 4, 3)), Each(3))
      << "and it goes on working";
}

TEST_F(Faults, AReadPastThreadgroupMemoryIsCaught) {
  expect_caught("out of bounds", "read_group_memory", {1, kThreads, (kThreads - 4) * sizeof(float)});
}

TEST_F(Faults, ThreadgroupMemoryIsPoisoned) { EXPECT_THAT(run("read_group_memory"), Each(IsNan())); }

TEST_F(Faults, AMissedCollectiveIsCaught) {
  expect_caught("waits at tests/backends/metal/faults.metal:", "sum_without_a_lane");
  expect_caught("thread 32 has ended", "barrier_without_a_simdgroup");
  expect_caught("matrix operations", "load_without_a_lane");
  expect_caught("matrix operations", "load_from_two_places");
}

TEST_F(Faults, TheDevicesLimitsHold) {
  expect_caught("threadgroup memory is 32784", "fast_gelu", {1, kThreads, kMaxGroupBytes + 1});
  expect_caught("threads is 48", "fast_gelu", {1, 48});
  expect_caught("threads is 512", "fast_gelu", {1, 512});
  expect_caught("none of that name", "millstone");
}

TEST_F(Faults, GeluIsFiniteUnderFastMath) {
  constexpr uint32_t kCount = 1 << 16;  // every finite BF16
  std::vector<float> inputs(kCount);
  for (uint32_t i = 0; i < kCount; ++i)
    inputs[i] = std::isfinite(float_from_bits(i << 16)) ? float_from_bits(i << 16) : 0;
  const std::vector<float> results = run("fast_gelu", thread_grid(kCount), inputs);
  for (uint32_t i = 0; i < kCount; ++i) {
    ASSERT_TRUE(std::isfinite(results[i])) << inputs[i];
    if (std::abs(inputs[i]) < 100) continue;
    ASSERT_NEAR(results[i], std::max(inputs[i], 0.F), std::max(inputs[i], 1.F) * 0x1p-22) << inputs[i];
  }
}

TEST(Emulator, CatchesAShippedKernelThatReadsPastItsInput) {
  constexpr int64_t kColumns = 64;
  Emulator emulator;
  const std::shared_ptr x = emulator.allocate((kColumns - 4) * sizeof(float));
  const std::shared_ptr out = emulator.allocate(kColumns * sizeof(float));
  Encoder encoder(emulator);
  const auto view = [&](std::byte* data) { return encoder.view(dense(data, DataType::kF32, {1, 1, 1, 1})); };
  encoder.dispatch({"norm"},
                   msl::NormArguments{.x = view(x.get()), .out = view(out.get()), .shape = {1, 1, 1, kColumns}},
                   {1, msl::kLanes});
  EXPECT_THAT([&] { encoder.submit(); }, ThrowsMessage<Error>(HasSubstr("norm_any: thread 15 touched memory")));
}

// But for the benchmark's, whose results nothing reads.
std::set<std::string, std::less<>> barriers_in_the_source() {
  std::set<std::string, std::less<>> sites;
  for (const auto& entry : std::filesystem::directory_iterator(QUERN_KERNELS_FOLDER)) {
    const std::string name = entry.path().filename();
    std::ifstream file(entry.path());
    int number = 1;
    for (std::string line; name != "peaks.metal" && std::getline(file, line); ++number) {
      if (line.find("_barrier(") == std::string::npos) continue;
      sites.insert("src/backends/metal/kernels/" + name + ":" + std::to_string(number));
    }
  }
  return sites;
}

// The shipped kernels give the same logits in any order of their threads, until any one of their barriers is removed.
TEST(Emulator, CatchesTheRemovalOfEachBarrier) {
  if (!find_format(static_cast<uint32_t>(IQ4_NL::kFormat))) GTEST_SKIP() << "the build has no format with a table";
  test::RandomWeights random(1);
  const Plan plan = test::random_plan(
      {.formats = {IQ4_NL::kFormat}, .width = 1056, .vocabulary = 70, .hidden = 64, .norm = NormKind::kLayer}, random);
  BarrierWatch watch;
  Emulator emulator(entry_points(), &watch);
  const auto executor = compile(plan, {.kv_pages = 1}, emulator);
  const auto logits = [&] {
    std::vector<Token> tokens(kPageTokens);
    std::iota(tokens.begin(), tokens.end(), 0);
    const size_t cut = tokens.size() - 2, vocabulary = plan.vocabulary();
    std::vector<float> rows(tokens.size() * vocabulary);
    const int32_t page = 0;
    SequenceStep prompt{std::span(tokens).first(cut), 0, {&page, 1}, std::span(rows).first(cut * vocabulary)};
    SequenceStep rest{
        std::span(tokens).subspan(cut), static_cast<int>(cut), {&page, 1}, std::span(rows).subspan(cut * vocabulary)};
    executor->step({&prompt, 1});
    executor->step({&rest, 1});
    return rows;
  };
  const std::vector<float> right = logits();
  ASSERT_TRUE(logits() == right);
  const auto sites = watch.met;
  EXPECT_EQ(sites, barriers_in_the_source());
  for (const std::string& site : sites) {
    watch.removed = site;
    EXPECT_FALSE(logits() == right) << site;
  }
}

}  // namespace
}  // namespace quern::metal
