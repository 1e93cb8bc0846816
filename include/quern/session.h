#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "quern/attention.h"
#include "quern/logits.h"
#include "quern/model.h"
#include "quern/sampling.h"

namespace quern {

struct SessionOptions {
  std::string device = "auto";  // or cpu, cuda[:N], reference
  int threads = 0;              // for the CPU; 0 picks
  // The most tokens that the session holds. 0 takes as much of `preferred_context` as the model was trained for and
  // the device's memory allows.
  int context = 0;
  int preferred_context = 4096;
  CacheType cache_type = CacheType::kF16;  // Q8_0 takes about half the memory, and is less accurate
};

struct GenerationOptions {
  Sampling sampling;
  int max_tokens = 1024;
  std::vector<Token> stop_tokens;  // usually Tokenizer::end_tokens(); they aren't passed on
  // Asked between the steps of a long prompt, which come before any token is received.
  std::function<bool()> is_cancelled;
};

enum class StopReason { kStopToken, kMaxTokens, kContextFull, kCancelled };

// Takes each generated token, and returns false to cancel.
using TokenReceiver = std::function<bool(Token)>;

// A model on a device, with the KV cache of one text. Each call continues that text. One thread may use it at a time.
class Session {
 public:
  explicit Session(const Model& model, const SessionOptions& options = {});
  Session(Session&& other) noexcept;
  Session& operator=(Session&& other) noexcept;
  ~Session();

  [[nodiscard]] int context() const;
  // Why `auto` left a GPU unused; empty if it didn't.
  [[nodiscard]] const std::string& gpu_passed_over() const;

  // Appends the prompt, then generates.
  StopReason generate(std::span<const Token> prompt, const GenerationOptions& options, const TokenReceiver& receive);
  // Appends the tokens, and hands over a row of logits for each, in pieces of at most 64 MiB.
  void logits(std::span<const Token> tokens, const LogitsReceiver& receive);
  // Cuts the session's text back to a start that it shares with `prompt`, and returns the rest of `prompt`, for
  // `generate`. That is at least its last token.
  [[nodiscard]] std::span<const Token> reuse_prefix(std::span<const Token> prompt);
  // Starts a new text.
  void clear();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace quern
