#include "engine/penalty_window.h"

namespace quern {

std::span<const TokenCount> PenaltyWindow::counts(std::span<const Token> tokens) {
  if (size_ == 0) return {};
  for (; counted_ < tokens.size(); ++counted_) {
    add(tokens[counted_]);
    if (counted_ >= size_) remove(tokens[counted_ - size_]);
  }
  return counts_;
}

void PenaltyWindow::add(Token token) {
  const auto [slot, is_new] = slots_.try_emplace(token, counts_.size());
  if (is_new) counts_.push_back({token, 0});
  ++counts_[slot->second].count;
}

void PenaltyWindow::remove(Token token) {
  const size_t slot = slots_.at(token);
  if (--counts_[slot].count > 0) return;
  counts_[slot] = counts_.back();
  slots_[counts_[slot].token] = slot;
  counts_.pop_back();
  slots_.erase(token);
}

}  // namespace quern
