#pragma once

#include <span>
#include <vector>

#include "engine/page_pool.h"
#include "engine/penalty_window.h"

namespace quern {

// Throws, naming the field and its value, if a setting is out of range.
void check_sampling(const Sampling& sampling);
void check_tokens(std::span<const Token> tokens, int vocabulary);
// Throws, giving both numbers, if there are more tokens than the context holds.
void check_fits(size_t tokens, int context);

struct SequenceLimits {
  int vocabulary = 0;
  int context = 0;  // the most tokens that one sequence may put in the cache
};

// The tokens of one text. The earlier ones are in the KV cache, and the rest are pending until a step feeds them.
class Sequence {
 public:
  // The pool must outlive the sequence.
  Sequence(PagePool& pool, SequenceLimits limits) : pool_(pool), limits_(limits) { restart_penalties(); }
  ~Sequence() { pool_.shrink(pages_, 0); }
  Sequence(const Sequence&) = delete;
  Sequence& operator=(const Sequence&) = delete;

  [[nodiscard]] std::span<const Token> tokens() const { return tokens_; }
  [[nodiscard]] int size() const { return static_cast<int>(tokens_.size()); }
  [[nodiscard]] int pending() const { return size() - cached_; }
  // A token drawn at the last position of the context has no place to be fed into.
  [[nodiscard]] bool past_context() const { return size() > limits_.context; }

  void set_sampling(const Sampling& sampling);
  // Throws, changing nothing, if a token is outside the vocabulary or the context is too short.
  void append(std::span<const Token> tokens);
  // Keeps the first `size` tokens, and frees the pages of the others.
  void truncate(int size);

  // Describes a step that feeds the next `count` pending tokens, and takes pages for them. Only a step that feeds all
  // of them can draw.
  SequenceStep begin_step(int count, bool draw);
  // Records that the step ran, and appends the token that it drew. Throws if its logits weren't finite.
  void finish_step(const SequenceStep& step);

 private:
  void restart_penalties();

  PagePool& pool_;
  SequenceLimits limits_;
  Sampling sampling_;
  PenaltyWindow penalties_;
  std::vector<Token> tokens_;
  std::vector<int32_t> pages_;
  int cached_ = 0;
};

}  // namespace quern
