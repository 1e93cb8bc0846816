#include <fmt/core.h>

#include <algorithm>

#include "cli/commands.h"
#include "cli/progress_bar.h"
#include "cli/read_text.h"
#include "cli/start_session.h"
#include "engine/sequence.h"

namespace quern::cli {
namespace {

// Editors and `echo` end the last line, which would otherwise make the model start a new one.
std::string read_prompt() {
  std::string text = read_text("-");
  if (text.ends_with('\n')) text.resize(text.size() - (text.ends_with("\r\n") ? 2 : 1));
  return text;
}

}  // namespace

void run(const RunArguments& arguments) {
  const Model model(arguments.model.source, download_bar());
  const Tokenizer tokenizer = model.tokenizer();
  const std::vector<Token> prompt =
      tokenizer.encode(arguments.prompt ? *arguments.prompt : read_prompt(), {.parse_control = arguments.special});
  check_fits(prompt.size(), arguments.context != 0 ? arguments.context : model.trained_context());

  GenerationOptions options = arguments.generation;
  options.stop_tokens = tokenizer.end_tokens();
  const auto needed = static_cast<int>(std::min<size_t>(prompt.size() + options.max_tokens, model.trained_context()));
  Session session = start_session(model, arguments.model, {.context = arguments.context, .preferred_context = needed});

  TextStream stream;
  const StopReason reason = session.generate(prompt, options, [&](Token token) {
    print(stream.push(tokenizer.piece(token)));
    return true;
  });
  print(stream.finish() + '\n');
  if (reason == StopReason::kMaxTokens) tell(fmt::format("stopped at --max-tokens {}", options.max_tokens));
  if (reason == StopReason::kContextFull)
    tell(fmt::format("stopped: the context of {} tokens is full", session.context()));
}

}  // namespace quern::cli
