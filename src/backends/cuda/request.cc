#include "backends/cuda/request.h"

#include <algorithm>

namespace quern::cuda {

void Request::describe(std::span<SequenceStep* const> group, int vocabulary, int logit_rows) {
  const auto clear_all = [](auto&... arrays) { (arrays.clear(), ...); };
  clear_all(slots, pages, rows, destinations, draws, draw_rows, seen);
  length = length_of(*group.front());
  for (int index = 0; index < std::ssize(group); ++index) {
    const SequenceStep& sequence = *group[index];
    const int tokens = static_cast<int>(sequence.tokens.size());
    for (int i = 0; i < tokens; ++i)
      slots.push_back({sequence.tokens[i], sequence.position + i, static_cast<int>(pages.size()), i + 1 == tokens});
    const auto used = sequence.pages.first(divide_up(sequence.position + tokens, kPageTokens));
    pages.insert(pages.end(), used.begin(), used.end());

    const int wanted = static_cast<int>(sequence.logits.size() / vocabulary);
    const int count = std::max(wanted, length == Length::kOneToken || sequence.draw ? 1 : 0);
    for (int i = 0; i < count; ++i) {
      rows.push_back(static_cast<int>(slots.size()) - count + i);
      destinations.push_back(wanted > 0 ? &sequence.logits[static_cast<size_t>(i) * vocabulary] : nullptr);
    }
    if (!sequence.draw) continue;
    const Draw& draw = *sequence.draw;
    draw_rows.push_back(rows.size() - 1);
    draws.push_back({draw.sampling, draw.position, static_cast<int>(draw_rows.back() % logit_rows),
                     static_cast<int>(seen.size()), static_cast<int>(draw.seen.size()), index});
    seen.insert(seen.end(), draw.seen.begin(), draw.seen.end());
  }
}

bool Request::wants_logits() const {
  return std::ranges::any_of(destinations, [](const float* destination) { return destination != nullptr; });
}

bool Request::can_continue() const {
  // The host counts the tokens to penalize, and hands out pages.
  const auto has_room = [](const TokenSlot& slot) { return (slot.position + 1) % kPageTokens != 0; };
  return length == Length::kOneToken && draws.size() == slots.size() && seen.empty() && !wants_logits() &&
         std::ranges::all_of(slots, has_room);
}

void Request::continue_with_drawn() {
  for (TokenSlot& slot : slots) slot.token = TokenSlot::kJustDrawn, ++slot.position;
  for (DrawTask& draw : draws) ++draw.position;
}

}  // namespace quern::cuda
