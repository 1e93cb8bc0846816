#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backends/executor.h"
#include "engine/sequence.h"
#include "quern/logits.h"

namespace quern {

// One sequence's share of a step.
struct Work {
  Sequence* sequence = nullptr;
  int tokens = 0;           // how many of its pending tokens to feed
  bool draw = false;        // appends a sampled token to the sequence
  std::span<float> logits;  // as in SequenceStep
  bool continues = false;   // the same
};

// Runs sequences on an executor, out of one pool of KV pages. One thread may use it at a time.
class Engine {
 public:
  // The executor was compiled with `kv_pages` pages.
  Engine(std::unique_ptr<Executor> executor, int kv_pages, SequenceLimits limits);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() = default;

  [[nodiscard]] const SequenceLimits& limits() const { return limits_; }
  [[nodiscard]] int max_step_tokens() const { return max_step_tokens_; }
  [[nodiscard]] size_t free_pages() const { return pool_.free_pages(); }
  // The engine must outlive it.
  std::unique_ptr<Sequence> new_sequence() { return std::make_unique<Sequence>(pool_, limits_); }

  // One step of the executor, over distinct sequences. What goes into it is the caller's policy.
  void step(std::span<const Work> batch);
  // Feeds each sequence all its pending tokens, in as many steps as that takes, and draws its next token. With
  // `continues`, the next call is likely to be the same.
  void advance(std::span<Sequence* const> sequences, bool continues = false);
  // Appends and feeds the tokens, and hands over their logits in pieces of bounded size.
  void logits(Sequence& sequence, std::span<const Token> tokens, const LogitsReceiver& receive);

 private:
  std::unique_ptr<Executor> executor_;
  PagePool pool_;
  SequenceLimits limits_;
  int max_step_tokens_;
  // Kept between calls, so that decoding allocates nothing.
  std::vector<Work> batch_;
  std::vector<SequenceStep> steps_;
  std::vector<float> logits_;
};

}  // namespace quern
