// What the conformance suite leaves out: the self-check, the public memory functions, and the size of tiles.
#include "backends/metal/backend.h"

#include <gmock/gmock.h>

#include <array>

#include "backends/devices.h"
#include "backends/metal/emulator/emulator.h"
#include "quern/error.h"
#include "quern/metal.h"
#include "selftest/random_plan.h"

namespace quern::metal {
namespace {

using testing::Each;
using testing::HasSubstr;
using testing::Optional;
using testing::ThrowsMessage;

constexpr Device kEmulator{DeviceKind::kMetalEmulator}, kApple{DeviceKind::kMetal};

// One kernel does nothing.
class BrokenGpu : public Emulator {
 public:
  explicit BrokenGpu(std::string entry) : entry_(std::move(entry)) {}

  void submit(Work work, void* queue) override {
    std::erase_if(work.dispatches, [&](const Dispatch& dispatch) { return dispatch.kernel.entry() == entry_; });
    ++submissions;
    Emulator::submit(std::move(work), queue);
  }

  int submissions = 0;

 private:
  std::string entry_;
};

Plan plan_of(const test::PlanShape& shape) {
  test::RandomWeights random(7);
  return test::random_plan(shape, random);
}

TEST(MetalSelfCheck, FindsEachBrokenKernelThatAModelUses) {
  const Plan plan = plan_of({.formats = {Q4_K::kFormat, Q6_K::kFormat}, .head_size = 128});
  for (const char* name : {"norm", "rope", "store_kv", "one_query", "merge_splits", "many_queries_128", "elementwise",
                           "pick_highest", "scores", "sort_pairs", "mix_experts"}) {
    BrokenGpu gpu(name + std::string("_any"));
    EXPECT_THAT(self_check(gpu, &plan), Optional(HasSubstr("failed its self-check"))) << name;
  }
  for (const char* name : {"dequantize", "pack", "matrix_vector", "matrix_matrix"}) {
    BrokenGpu gpu(name + std::string("_Q6_K"));
    EXPECT_THAT(self_check(gpu, &plan), Optional(HasSubstr("results for Q6_K are off"))) << name;
  }
  BrokenGpu gpu("matrix_vector_Q8_0");
  EXPECT_EQ(self_check(gpu, &plan), std::nullopt);
}

TEST(MetalSelfCheck, TellsOfAKernelThatCantBeBuilt) {
  Emulator gpu(EntryPoints{});
  EXPECT_THAT(self_check(gpu, nullptr), Optional(HasSubstr("pack_F32")));
}

// Models have such rows for tokens that they never saw. Their products are subnormal, which a GPU takes for 0.
TEST(MetalSelfCheck, PassesWeightsThatAreNearlyZero) {
  test::RandomWeights random(1);
  Plan plan = plan_of({.layers = 0});
  plan.token_embedding = random.matrix(BF16::kFormat, plan.vocabulary(), plan.width(), 1e-21F);
  EXPECT_EQ(self_check(gpu_of(kEmulator), &plan), std::nullopt);
}

TEST(MetalSelfCheck, TheAutomaticChoiceSaysWhyItTakesTheCpu) {
  const Plan plan = plan_of({});
  const std::array gpus = {kApple, kEmulator};
  EXPECT_EQ(choose_among(gpus, &plan).device, kEmulator);

  const Plan wide = plan_of({.heads = 1, .kv_heads = 1, .head_size = 320});
  const DeviceChoice choice = choose_among(gpus, &wide);
  EXPECT_EQ(choice.device, Device{DeviceKind::kCpu});
  EXPECT_THAT(choice.passed_over, HasSubstr("metal: this build of Quern has no Metal backend"));
  EXPECT_THAT(choice.passed_over, HasSubstr("metal-emulator: the model's heads have 320 elements"));

  // The squares of these weights are past the range of F32.
  test::RandomWeights random(1);
  Plan vast = plan_of({.layers = 0});
  vast.token_embedding = random.matrix(BF16::kFormat, vast.vocabulary(), vast.width(), 1e25F);
  EXPECT_THAT(choose_among(gpus, &vast).passed_over, HasSubstr("metal-emulator: it failed its self-check"));
}

TEST(Metal, AStepIsOneCommandBuffer) {
  BrokenGpu gpu("");
  const auto executor = compile(plan_of({.layers = 2, .experts = 4, .used = 2}), {.kv_pages = 2}, gpu);
  const std::vector<Token> tokens(9, 1);
  const std::array pages = {0, 1};
  std::array<SequenceStep, 2> batch = {{{.tokens = tokens, .pages = {&pages[0], 1}, .draw = Draw{}},
                                        {.tokens = {tokens.data(), 1}, .pages = {&pages[1], 1}, .draw = Draw{}}}};
  gpu.submissions = 0;
  executor->step(batch);
  EXPECT_EQ(gpu.submissions, 1);
}

TEST(Metal, OperationsTakeOnlyTheDevicesMemory) {
  constexpr int64_t kCount = 12;
  const std::shared_ptr memory = allocate(kEmulator, kCount * sizeof(float));
  const std::span numbers(reinterpret_cast<float*>(memory.get()), kCount);
  std::ranges::fill(numbers, 3);
  const auto doubled = [&](float* data, int64_t count) {
    const Tensor x{data, DataType::kF32, {count}, kEmulator};
    scale(x, 2, x);
    wait(kEmulator);
  };
  doubled(numbers.data(), kCount);

  std::array<float, kCount> own{};
  const auto is_refused = ThrowsMessage<Error>(HasSubstr("aren't inside memory from quern::metal::allocate"));
  EXPECT_THAT([&] { doubled(own.data(), kCount); }, is_refused);
  EXPECT_THAT([&] { doubled(numbers.data(), kCount + 1); }, is_refused);
  EXPECT_THAT(std::vector(numbers.begin(), numbers.end()), Each(6));
  EXPECT_THAT([] { allocate(Device{}, 1); }, ThrowsMessage<Error>(HasSubstr("cpu is not a Metal device")));
  EXPECT_THAT([&] { allocate(kEmulator, SIZE_MAX); }, ThrowsMessage<Error>(HasSubstr("out of memory")));
}

TEST(Metal, TheBenchmarksKernelsStayInBounds) {
  constexpr size_t kBytes = 1 << 20;
  const std::unique_ptr workbench = open_workbench(gpu_of(kEmulator));
  const Workbench::Memory from = workbench->allocate(kBytes), to = workbench->allocate(kBytes);
  for (size_t i = 0; i < kBytes; ++i) from.get()[i] = static_cast<std::byte>(i % 251);
  workbench->stream_copy(to.get(), from.get(), kBytes);
  EXPECT_TRUE(std::equal(from.get(), from.get() + kBytes, to.get()));
  EXPECT_NO_THROW(workbench->stream_read(from.get(), kBytes));
  EXPECT_NO_THROW(workbench->multiply(false));
}

TEST(Metal, TilesAreNearTheSizeOfTheirBlocks) {
  constexpr int64_t kRows = 8, kColumns = 2048;
  for (const FormatInfo& info : all_formats()) {
    const std::vector<uint32_t> blocks(kRows * kColumns);
    const Weights weights({blocks.data(), info.format, {kRows, kColumns}}, kEmulator);
    // A slice's 32 trits take 7 bytes, where a file has 6.5.
    EXPECT_LE(weights.bytes(), kRows * info.bytes(kColumns) * (info.name == "TQ1_0" ? 1.075 : 1.05)) << info.name;
  }
}

// Blocks on the host go over in pieces of 32 MiB: here parts of one matrix, and then several matrices at once.
TEST(Metal, LargeWeightsArePackedWhole) {
  constexpr int64_t kColumns = 1024, kAllRows = 9000;
  std::vector<float> values(kAllRows * kColumns);
  for (int64_t row = 0; row < kAllRows; ++row) values[row * kColumns + row % kColumns] = static_cast<float>(row);
  for (const int64_t matrices : {1, 1000}) {
    const Weights weights({values.data(), F32::kFormat, {matrices, kAllRows / matrices, kColumns}}, kEmulator);
    const std::shared_ptr memory = allocate(kEmulator, (kColumns + kAllRows) * sizeof(float));
    auto *const ones = reinterpret_cast<float*>(memory.get()), *const sums = ones + kColumns;
    std::fill_n(ones, kColumns, 1);
    matmul(weights, {ones, DataType::kF32, {matrices, 1, kColumns}, kEmulator, {0, 0, 1}},
           {sums, DataType::kF32, {matrices, 1, kAllRows / matrices}, kEmulator});
    for (int64_t row = 0; row < kAllRows; ++row) ASSERT_EQ(sums[row], row) << matrices << " matrices";
  }
}

}  // namespace
}  // namespace quern::metal
