// The interface that every backend implements.
#pragma once

#include <span>
#include <vector>

#include "backends/draw.h"
#include "backends/plan.h"
#include "quern/attention.h"

namespace quern {

// One sequence's part of a batch. Its results are the same bits whatever else is in the batch.
struct SequenceStep {
  std::span<const Token> tokens;   // at least one, each inside the vocabulary
  int position = 0;                // of tokens[0]; the earlier positions are in the cache
  std::span<const int32_t> pages;  // pages[p / kPageTokens] holds position p, up to the last of `tokens`
  std::span<float> logits;         // receives a row for each of the last logits.size() / vocabulary tokens
  std::optional<Draw> draw;        // asks for a token, drawn from the last row of logits
  Token drawn = kNoToken;          // the answer to `draw`
  // A hint that the next step will be this batch again, with `drawn` fed and the same draw. An executor may start on
  // it.
  bool continues = false;
};

struct ExecutorOptions {
  int kv_pages = 0;  // each has room in every attention step
  int threads = 0;   // for the CPU; 0 picks
  CacheType cache_type = CacheType::kF16;
};

// A plan compiled for one device, with its weights and its KV cache. One thread may use it at a time.
class Executor {
 public:
  virtual ~Executor() = default;

  // The most tokens, over all sequences, that one step takes.
  [[nodiscard]] virtual int max_step_tokens() const = 0;
  // Runs the plan on a batch of distinct sequences, and returns when the results are on the host. The caller has
  // checked tokens, positions and pages.
  virtual void step(std::span<SequenceStep> batch) = 0;
};

}  // namespace quern
