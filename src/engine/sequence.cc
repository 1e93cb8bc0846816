#include "engine/sequence.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <string_view>
#include <utility>

#include "quern/error.h"

namespace quern {
namespace {

template <class Number>
void check_setting(std::string_view name, Number value, bool in_range, std::string_view range) {
  if (!in_range || !std::isfinite(value)) throw Error(fmt::format("{} is {}, but must be {}", name, value, range));
}

bool all_finite(std::span<const float> values) {
  int finite = 1;  // with no early exit, so that the loop vectorizes
  for (const float value : values) finite &= static_cast<int>(std::isfinite(value));
  return finite != 0;
}

}  // namespace

void check_sampling(const Sampling& sampling) {
  check_setting("the penalty window", sampling.penalty_window, sampling.penalty_window >= 0, "0 or more");
  check_setting("the repeat penalty", sampling.repeat_penalty, sampling.repeat_penalty > 0, "finite and above 0");
  check_setting("the frequency penalty", sampling.frequency_penalty, true, "finite");
  check_setting("the presence penalty", sampling.presence_penalty, true, "finite");
  check_setting("top-k", sampling.top_k, sampling.top_k >= 0, "0 or more");
  check_setting("top-p", sampling.top_p, sampling.top_p >= 0 && sampling.top_p <= 1, "from 0 to 1");
  check_setting("min-p", sampling.min_p, sampling.min_p >= 0 && sampling.min_p <= 1, "from 0 to 1");
  check_setting("the temperature", sampling.temperature, sampling.temperature >= 0, "finite and 0 or more");
}

void check_tokens(std::span<const Token> tokens, int vocabulary) {
  for (const Token token : tokens) {
    if (token < 0 || token >= vocabulary) {
      throw Error(fmt::format("token {} is outside the model's vocabulary of {}", token, vocabulary));
    }
  }
}

void check_fits(size_t tokens, int context) {
  if (std::cmp_greater(tokens, context))
    throw Error(fmt::format("{} tokens don't fit in a context of {}", tokens, context));
}

void Sequence::set_sampling(const Sampling& sampling) {
  check_sampling(sampling);
  sampling_ = sampling;
  restart_penalties();
}

void Sequence::append(std::span<const Token> tokens) {
  check_fits(tokens_.size() + tokens.size(), limits_.context);
  check_tokens(tokens, limits_.vocabulary);
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
}

void Sequence::truncate(int size) {
  tokens_.resize(std::min(size, this->size()));
  cached_ = std::min(cached_, size);
  pool_.shrink(pages_, pages_for(cached_));
  restart_penalties();
}

SequenceStep Sequence::begin_step(int count, bool draw) {
  if (count < 1 || count > pending() || (draw && count < pending())) {
    throw Error(fmt::format("a step can't feed {} of a sequence's {} pending tokens", count, pending()));
  }
  check_fits(cached_ + count, limits_.context);
  pool_.grow(pages_, pages_for(cached_ + count));
  SequenceStep step{.tokens = tokens().subspan(cached_, count), .position = cached_, .pages = pages_};
  if (draw) step.draw = Draw{.sampling = sampling_, .position = size(), .seen = penalties_.counts(tokens_)};
  return step;
}

void Sequence::finish_step(const SequenceStep& step) {
  if ((step.draw && step.drawn == kNoToken) || !all_finite(step.logits)) {
    throw Error(
        fmt::format("the model gave NaN or infinite logits within its first {} tokens; its weights may be damaged",
                    cached_ + step.tokens.size()));
  }
  cached_ += static_cast<int>(step.tokens.size());
  if (step.draw) tokens_.push_back(step.drawn);
}

void Sequence::restart_penalties() {
  const bool penalizes =
      sampling_.repeat_penalty != 1 || sampling_.frequency_penalty != 0 || sampling_.presence_penalty != 0;
  penalties_ = PenaltyWindow(penalizes ? sampling_.penalty_window : 0);
}

}  // namespace quern
