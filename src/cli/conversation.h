#pragma once

#include "cli/commands.h"
#include "quern/chat.h"

namespace quern::cli {

// The messages of `quern run`, and its replies to them.
class Conversation {
 public:
  // Throws if the template can't be read, or refuses the options.
  Conversation(const Tokenizer& tokenizer, const RunArguments& arguments);

  [[nodiscard]] ChatPrompt prompt_for(const std::string& text) const { return render(text, 0); }
  // Prints the reply to a user's message, and keeps both. If the context fills, the oldest exchanges are forgotten.
  StopReason reply(Session& session, const std::string& text, GenerationOptions options);
  void clear() { exchanges_.clear(); }

 private:
  struct Exchange {
    Message question, answer;
  };

  [[nodiscard]] ChatPrompt render(const std::string& text, size_t skipped_exchanges) const;
  // The prompt, once it fits beside that much of the reply.
  ChatPrompt make_room(const std::string& text, size_t reply_tokens, int context);

  Tokenizer tokenizer_;
  ChatTemplate template_;
  ChatOptions options_;
  std::optional<std::string> system_;
  bool is_verbose_;
  std::vector<Exchange> exchanges_;
  size_t forgotten_ = 0;  // exchanges that the user has yet to be told of
};

}  // namespace quern::cli
