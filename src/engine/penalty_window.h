#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "backends/draw.h"

namespace quern {

// Counts the latest tokens of a growing sequence, in constant time for each new one.
class PenaltyWindow {
 public:
  explicit PenaltyWindow(size_t size = 0) : size_(size) {}

  // `tokens` starts with those of the previous call. The result lasts until the next one.
  std::span<const TokenCount> counts(std::span<const Token> tokens);

 private:
  void add(Token token);
  void remove(Token token);

  size_t size_;
  size_t counted_ = 0;  // how many tokens the window has moved over
  std::vector<TokenCount> counts_;
  std::unordered_map<Token, size_t> slots_;  // indices into counts_
};

}  // namespace quern
