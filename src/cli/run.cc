#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>

#include "cli/conversation.h"
#include "cli/interrupt.h"
#include "cli/line_editor.h"
#include "cli/progress_bar.h"
#include "cli/read_text.h"
#include "cli/start_session.h"
#include "engine/sequence.h"
#include "quern/error.h"

namespace quern::cli {
namespace {

constexpr int kChatContext = 16384;

// Editors and `echo` end the last line, which would otherwise make the model start a new one.
std::string read_prompt(const RunArguments& arguments) {
  if (arguments.prompt) return *arguments.prompt;
  std::string text = read_text("-");
  if (text.ends_with('\n')) text.resize(text.size() - (text.ends_with("\r\n") ? 2 : 1));
  return text;
}

std::optional<std::string> read_piped_line() {
  constexpr std::string_view kByteOrderMark = "\uFEFF";
  std::string line;
  if (!std::getline(std::cin, line)) return std::nullopt;
  if (line.ends_with('\r')) line.pop_back();
  return line.substr(line.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0);
}

class Run {
 public:
  explicit Run(const RunArguments& arguments)
      : arguments_(arguments), model_(arguments.model.source, download_bar()), tokenizer_(model_.tokenizer()) {
    const bool wants_template = arguments.chat || arguments.system || arguments.template_file || arguments.thinking ||
                                !arguments.variables.empty();
    const bool takes_own = !arguments.raw && !arguments.special && !tokenizer_.chat_template().empty();
    if (wants_template || takes_own) conversation_.emplace(tokenizer_, arguments);
    options_ = {.sampling = arguments.sampling,
                .max_tokens = arguments.max_tokens.value_or(conversation_ ? kUsualReplyTokens : options_.max_tokens),
                .stop_tokens = tokenizer_.end_tokens()};
  }

  void start() {
    if (!conversation_) return continue_text(read_prompt(arguments_));
    if (arguments_.chat || (!arguments_.prompt && is_typed_)) return chat();
    const std::string text = read_prompt(arguments_);
    Session session = session_for(conversation_->prompt_for(text).tokens.size());
    tell_end(conversation_->reply(session, text, options_), session);
  }

 private:
  [[nodiscard]] Session session_for(size_t prompt_tokens) const {
    check_fits(prompt_tokens, arguments_.context != 0 ? arguments_.context : model_.trained_context());
    return session_of(std::min<size_t>(prompt_tokens + options_.max_tokens, model_.trained_context()));
  }

  [[nodiscard]] Session session_of(int preferred_context) const {
    return start_session(model_, arguments_.model,
                         {.context = arguments_.context, .preferred_context = preferred_context});
  }

  void tell_end(StopReason reason, const Session& session) const {
    if (reason == StopReason::kMaxTokens) tell(fmt::format("stopped at --max-tokens {}", options_.max_tokens));
    if (reason == StopReason::kContextFull)
      tell(fmt::format("stopped: the context of {} tokens is full", session.context()));
  }

  void continue_text(const std::string& text) const {
    const std::vector<Token> prompt = tokenizer_.encode(text, {.parse_control = arguments_.special});
    Session session = session_for(prompt.size());
    TextStream stream;
    const StopReason reason = session.generate(prompt, options_, [&](Token token) {
      print(stream.push(tokenizer_.piece(token)));
      return true;
    });
    print(stream.finish() + '\n');
    tell_end(reason, session);
  }

  void chat() {
    Session session = session_of(kChatContext);
    std::optional<LineEditor> editor;
    std::optional<Interrupt> between_turns;  // for a key that is held down
    if (is_typed_) {
      between_turns.emplace(Interrupt::Calls::kGoOn);
      editor.emplace();
      tell("Ctrl-C stops a reply, Alt-Enter adds a line, /clear starts anew, and /exit or Ctrl-D leaves");
    }
    const auto read = [&] { return editor ? editor->read() : read_piped_line(); };
    for (auto text = arguments_.prompt ? arguments_.prompt : read(); text && *text != "/exit"; text = read()) {
      if (*text == "/clear") {
        conversation_->clear();
      } else if (!text->empty()) {
        answer(*text, session);
      }
    }
  }

  // Someone at a terminal can go on after an error, without the message that caused it.
  void answer(const std::string& text, Session& session) try {
    const Interrupt interrupt(Interrupt::Calls::kGoOn);
    GenerationOptions options = options_;
    options.is_cancelled = [&] { return interrupt.happened(); };
    tell_end(conversation_->reply(session, text, options), session);
  } catch (const Error& error) {
    if (!is_typed_) throw;
    tell(error.what());
  }

  const RunArguments& arguments_;
  Model model_;
  Tokenizer tokenizer_;
  std::optional<Conversation> conversation_;
  GenerationOptions options_;
  bool is_typed_ = isatty(STDIN_FILENO) != 0;
};

}  // namespace

void run(const RunArguments& arguments) { Run(arguments).start(); }

}  // namespace quern::cli
