#include "engine/engine.h"

#include <fmt/core.h>

#include <algorithm>

#include "quern/error.h"

namespace quern {
namespace {

constexpr int kMaxLogitsPerStep = 16 << 20;  // 64 MiB

}  // namespace

Engine::Engine(std::unique_ptr<Executor> executor, int kv_pages, SequenceLimits limits)
    : executor_(std::move(executor)),
      pool_(kv_pages),
      limits_(limits),
      max_step_tokens_(executor_->max_step_tokens()) {}

void Engine::step(std::span<const Work> batch) {
  steps_.clear();
  int64_t tokens = 0;
  for (const Work& work : batch) {
    steps_.push_back(work.sequence->begin_step(work.tokens, work.draw));
    steps_.back().logits = work.logits;
    steps_.back().continues = work.continues && work.draw && work.sequence->size() < limits_.context;
    tokens += work.tokens;
  }
  if (tokens < 1 || tokens > max_step_tokens_) {
    throw Error(fmt::format("a step takes 1 to {} tokens, not {}", max_step_tokens_, tokens));
  }
  executor_->step(steps_);
  for (size_t i = 0; i < batch.size(); ++i) batch[i].sequence->finish_step(steps_[i]);
}

void Engine::advance(std::span<Sequence* const> sequences, bool continues) {
  batch_.clear();
  int room = max_step_tokens_;
  for (Sequence* sequence : sequences) {
    // Where a prompt is cut depends on that prompt alone, because a backend may round differently for other cuts.
    int left = sequence->pending();
    do {
      const int tokens = std::min(left, max_step_tokens_);
      if (tokens > room) {
        step(batch_);
        batch_.clear();
        room = max_step_tokens_;
      }
      left -= tokens;
      room -= tokens;
      batch_.push_back({.sequence = sequence, .tokens = tokens, .draw = left == 0, .continues = continues});
    } while (left > 0);
  }
  step(batch_);
}

void Engine::logits(Sequence& sequence, std::span<const Token> tokens, const LogitsReceiver& receive) {
  sequence.append(tokens);
  const int wanted = static_cast<int>(tokens.size());
  const int max_rows = std::clamp(kMaxLogitsPerStep / limits_.vocabulary, 1, max_step_tokens_);
  while (sequence.pending() > 0) {
    const int count = std::min(sequence.pending(), max_rows);
    const int earlier = std::max(sequence.pending() - wanted, 0);  // tokens that were pending before this call
    logits_.resize(static_cast<size_t>(std::max(count - earlier, 0)) * limits_.vocabulary);
    const Work work{.sequence = &sequence, .tokens = count, .logits = logits_};
    step({&work, 1});
    if (!logits_.empty()) receive(logits_);
  }
}

}  // namespace quern
