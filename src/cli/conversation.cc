#include "cli/conversation.h"

#include <fmt/core.h>
#include <unistd.h>

#include <cstdio>
#include <utility>

#include "cli/console.h"
#include "cli/read_text.h"
#include "engine/sequence.h"
#include "quern/error.h"

namespace quern::cli {
namespace {

ChatTemplate template_for(const Tokenizer& tokenizer, const RunArguments& arguments) try {
  if (arguments.template_file) return {tokenizer, read_text(*arguments.template_file)};
  return ChatTemplate(tokenizer);
} catch (const Error& error) {
  throw Error(fmt::format("{}. --template FILE names another, and --raw needs none", error.what()));
}

// The answer goes to standard output, and the reasoning to standard error, faint on a terminal.
class ReplyPrinter {
 public:
  void show(const ReplyStream::Delta& delta) {
    static const bool is_terminal = isatty(STDERR_FILENO) != 0;
    if (!delta.reasoning.empty()) {
      const std::string text = is_terminal ? fmt::format("\033[2m{}\033[22m", delta.reasoning) : delta.reasoning;
      std::fwrite(text.data(), 1, text.size(), stderr);
      is_reasoning_ = true;
    }
    if (delta.content.empty()) return;
    if (std::exchange(is_reasoning_, false)) std::fputs("\n\n", stderr);
    print(delta.content);
  }

 private:
  bool is_reasoning_ = false;
};

}  // namespace

Conversation::Conversation(const Tokenizer& tokenizer, const RunArguments& arguments)
    : tokenizer_(tokenizer),
      template_(template_for(tokenizer, arguments)),
      options_{.variables = arguments.variables, .thinking = arguments.thinking},
      is_verbose_(arguments.verbose) {
  const std::string without_system = prompt_for("Hello").text;
  system_ = arguments.system;
  if (system_ && !system_->empty() && prompt_for("Hello").text == without_system) {
    tell("warning: the system prompt changes nothing in this model's template");
  }
}

ChatPrompt Conversation::render(const std::string& text, size_t skipped_exchanges) const {
  std::vector<Message> messages;
  if (system_) messages.push_back({"system", *system_});
  for (const auto& [question, answer] : std::span(exchanges_).subspan(skipped_exchanges)) {
    messages.push_back(question);
    messages.push_back(answer);
  }
  messages.push_back({"user", text});
  return template_.render(messages, options_);
}

ChatPrompt Conversation::make_room(const std::string& text, size_t reply_tokens, int context) {
  ChatPrompt prompt = render(text, 0);
  if (std::cmp_less_equal(prompt.tokens.size() + reply_tokens, context)) return prompt;
  // What is kept must be computed again, so it frees half of the context for the turns to come.
  size_t too_few = 0, enough = exchanges_.size();
  while (too_few + 1 < enough) {
    const size_t middle = (too_few + enough) / 2;
    (std::cmp_less_equal(render(text, middle).tokens.size() + reply_tokens, context / 2) ? enough : too_few) = middle;
  }
  prompt = render(text, enough);
  check_fits(prompt.tokens.size(), context);
  exchanges_.erase(exchanges_.begin(), exchanges_.begin() + static_cast<ptrdiff_t>(enough));
  forgotten_ += enough;
  return prompt;
}

StopReason Conversation::reply(Session& session, const std::string& text, GenerationOptions options) {
  const auto tell_forgotten = [&] {
    if (forgotten_ == 0) return;
    tell(fmt::format("the context of {} tokens filled, so the oldest {} messages are forgotten", session.context(),
                     2 * std::exchange(forgotten_, 0)));
  };
  ChatPrompt prompt = make_room(text, 0, session.context());
  tell_forgotten();
  std::span<const Token> rest = session.reuse_prefix(prompt.tokens);
  const size_t prompt_tokens = prompt.tokens.size(), cached_tokens = prompt_tokens - rest.size();

  ReplyStream stream(tokenizer_, prompt);
  ReplyPrinter printer;
  std::vector<Token> generated;
  const auto receive = [&](Token token) {
    generated.push_back(token);
    printer.show(stream.push(token));
    return !options.is_cancelled || !options.is_cancelled();
  };
  const int max_tokens = options.max_tokens;
  StopReason reason = session.generate(rest, options, receive);
  while (reason == StopReason::kContextFull && !exchanges_.empty()) {
    prompt = make_room(text, generated.size(), session.context());
    prompt.tokens.insert(prompt.tokens.end(), generated.begin(), generated.end());
    if (std::ssize(prompt.tokens) > session.context()) break;
    options.max_tokens = max_tokens - static_cast<int>(generated.size());
    reason = session.generate(session.reuse_prefix(prompt.tokens), options, receive);
  }
  printer.show(stream.finish());
  print("\n");
  tell_forgotten();
  if (is_verbose_) {
    tell(fmt::format("{} tokens of prompt, {} of them cached, and {} of reply", prompt_tokens, cached_tokens,
                     generated.size()));
  }
  if (reason != StopReason::kCancelled || !generated.empty()) exchanges_.push_back({{"user", text}, stream.message()});
  return reason;
}

}  // namespace quern::cli
