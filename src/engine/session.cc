#include "quern/session.h"

#include <fmt/core.h>

#include <algorithm>

#include "engine/capacity.h"
#include "engine/model_contents.h"
#include "quern/error.h"

namespace quern {

struct Session::State {
  Model model;  // a backend may read the plan for as long as it runs
  std::string gpu_passed_over;
  std::unique_ptr<Engine> engine;
  std::unique_ptr<Sequence> sequence;
};

Session::Session(const Model& model, const SessionOptions& options) {
  const PlannedModel& planned = model.contents_->planned;
  const DeviceChoice choice = choose_device(parse_device(options.device), planned.plan);
  const int context = options.context != 0
                          ? options.context
                          : fitting_context(planned, choice.device, options.preferred_context, options.cache_type);
  auto engine = start_engine(planned.plan, choice.device, {.context = context, .cache_type = options.cache_type},
                             options.threads);
  auto sequence = engine->new_sequence();
  state_ = std::make_unique<State>(State{model, choice.passed_over, std::move(engine), std::move(sequence)});
}

Session::Session(Session&& other) noexcept = default;
Session& Session::operator=(Session&& other) noexcept = default;
Session::~Session() = default;

int Session::context() const { return state_->engine->limits().context; }

const std::string& Session::gpu_passed_over() const { return state_->gpu_passed_over; }

StopReason Session::generate(std::span<const Token> prompt, const GenerationOptions& options,
                             const TokenReceiver& receive) {
  Sequence* const sequence = state_->sequence.get();
  if (options.max_tokens < 0) {
    throw Error(fmt::format("the token limit is {}, but must be 0 or more", options.max_tokens));
  }
  if (prompt.empty() && sequence->pending() == 0) throw Error("the prompt is empty");
  sequence->set_sampling(options.sampling);
  if (!prompt.empty()) sequence->append(prompt);  // the last token may be past the context
  for (int generated = 0; generated < options.max_tokens; ++generated) {
    if (sequence->past_context()) return StopReason::kContextFull;
    // These are the cuts that advance() would make.
    for (const Work cut{sequence, state_->engine->max_step_tokens()}; sequence->pending() > cut.tokens;) {
      state_->engine->step({&cut, 1});
      if (options.is_cancelled && options.is_cancelled()) return StopReason::kCancelled;
    }
    // A caller that brings no prompt is taking the text a piece at a time.
    state_->engine->advance({&sequence, 1}, generated + 1 < options.max_tokens || prompt.empty());
    const Token token = sequence->tokens().back();
    if (std::ranges::find(options.stop_tokens, token) != options.stop_tokens.end()) return StopReason::kStopToken;
    if (!receive(token)) return StopReason::kCancelled;
  }
  return StopReason::kMaxTokens;
}

void Session::logits(std::span<const Token> tokens, const LogitsReceiver& receive) {
  state_->engine->logits(*state_->sequence, tokens, receive);
}

std::span<const Token> Session::reuse_prefix(std::span<const Token> prompt) {
  const auto reusable = prompt.first(prompt.empty() ? 0 : prompt.size() - 1);
  const auto shared = std::ranges::mismatch(reusable, state_->sequence->tokens()).in1 - reusable.begin();
  state_->sequence->truncate(static_cast<int>(shared));
  return prompt.subspan(shared);
}

void Session::clear() { state_->sequence->truncate(0); }

}  // namespace quern
