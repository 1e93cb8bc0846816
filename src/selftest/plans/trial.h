// Runs sequences on a device, and checks every logit against the reference.
#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <random>
#include <string>
#include <vector>

#include "backends/devices.h"
#include "selftest/selftest.h"

namespace quern::test {

class DeviceTest : public testing::Test {
 protected:
  Device device_ = settings().device;
};

struct Sequence {
  std::vector<Token> tokens;
  std::vector<int32_t> pages;
  std::vector<float> expected;  // the reference's logits for all tokens, from one pass; empty to check nothing
  int position = 0;             // how many tokens the device has taken
};

// A sequence's part of one step.
struct Feed {
  static constexpr int kAllRows = -1;

  Sequence* sequence;
  int tokens;
  int rows = kAllRows;  // of logits
};

class Trial {
 public:
  using Logits = std::vector<float>;

  Trial(Plan plan, Device device, const ExecutorOptions& options = {.kv_pages = 64});

  // Replaces the allowed deviation, where a test's inputs make some roundings exact.
  void set_noise(double noise) { noise_ = noise; }
  [[nodiscard]] int max_step_tokens() const { return executor_->max_step_tokens(); }

  // A sequence with its own pages, in no order.
  Sequence sequence(std::vector<Token> tokens);
  Sequence random_sequence(int length);
  // The next sequence gets these pages first.
  void release(const Sequence& sequence);

  // Runs and checks one step. Gives each feed's logits.
  std::vector<Logits> step(const std::vector<Feed>& feeds);
  // Feeds one sequence alone, in as few steps as the device allows.
  void feed(Sequence& sequence, int tokens);
  // Feeds a random sequence in pieces of these lengths, and a long prompt if they leave out the device's kernels for
  // one.
  void run(const std::vector<int>& pieces);

 private:
  void run_one(const std::vector<int>& pieces);
  void compare(std::span<const float> actual, const Sequence& sequence) const;

  Plan plan_;
  std::unique_ptr<Executor> executor_;
  double noise_;
  bool has_long_prompt_kernels_;
  std::vector<int32_t> free_pages_;
  std::mt19937 random_;
};

}  // namespace quern::test
