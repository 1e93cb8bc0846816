#pragma once

#include <span>
#include <vector>

#include "backends/cuda/sampling/sampler.h"

namespace quern::cuda {

// A sequence's own length picks its kernels, so its results don't depend on the rest of the batch.
enum class Length { kOneToken, kShort, kLong };
constexpr int kLongestShort = 64;

inline Length length_of(const SequenceStep& sequence) {
  const size_t tokens = sequence.tokens.size();
  return tokens == 1 ? Length::kOneToken : tokens <= kLongestShort ? Length::kShort : Length::kLong;
}

// What a group of sequences asks for, as the arrays that the kernels read.
struct Request {
  Length length{};  // of each
  std::vector<TokenSlot> slots;
  std::vector<int32_t> pages;
  std::vector<int> rows;             // the tokens that need logits
  std::vector<float*> destinations;  // of each row on the host, or null
  std::vector<DrawTask> draws;       // whose answers are in the order of the sequences
  std::vector<size_t> draw_rows;
  std::vector<TokenCount> seen;

  bool operator==(const Request&) const = default;

  // The device holds `logit_rows` rows at a time.
  void describe(std::span<SequenceStep* const> group, int vocabulary, int logit_rows);
  [[nodiscard]] bool wants_logits() const;
  // Whether the device has all that it takes to go on with the tokens that it draws.
  [[nodiscard]] bool can_continue() const;
  // Becomes the request that does so.
  void continue_with_drawn();
};

}  // namespace quern::cuda
