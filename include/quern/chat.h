#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "quern/tokenizer.h"

namespace quern {

// A limit on a reply's tokens that leaves room for reasoning.
inline constexpr int kUsualReplyTokens = 4096;

struct ToolCall {
  std::string id;
  std::string name;
  std::string arguments;  // a JSON object, which the template sees as a mapping
};

struct Message {
  std::string role;  // system, developer, user, assistant or tool
  std::string content;
  std::string reasoning;
  std::vector<ToolCall> tool_calls;
  std::string tool_call_id;  // of the call that a tool's message answers
  std::string name;
};

// Reads a JSON array of messages as OpenAI's API has them. Parts of a content must be text, and are joined by newlines.
std::vector<Message> parse_messages(std::string_view json);

struct ChatOptions {
  std::string tools;                  // a JSON array as OpenAI's API has it, or empty
  std::string variables;              // a JSON object for the template, such as {"reasoning_effort": "low"}, or empty
  std::optional<bool> thinking;       // the variable enable_thinking
  bool add_generation_prompt = true;  // ends with the start of the assistant's turn
};

struct ChatPrompt {
  std::string text;           // to look at: encoding it again would let messages spell control tokens
  std::vector<Token> tokens;  // with exactly one BOS, if the model expects it
};

// A Jinja template that turns messages into a prompt. Any number of threads may use one, and copies share it.
class ChatTemplate {
 public:
  // Takes the model's own. Throws if it has none.
  explicit ChatTemplate(const Tokenizer& tokenizer);
  ChatTemplate(const Tokenizer& tokenizer, std::string_view source);

  // Nothing in the messages or the options becomes a control token. Throws if the template refuses them or passes a
  // limit.
  [[nodiscard]] ChatPrompt render(std::span<const Message> messages, const ChatOptions& options = {}) const;

 private:
  class Parsed;
  std::shared_ptr<const Parsed> usual_, with_tools_;
};

// Turns the tokens that follow a prompt into valid UTF-8, and keeps the model's reasoning apart from its answer.
class ReplyStream {
 public:
  struct Delta {
    std::string reasoning, content;
  };

  ReplyStream(Tokenizer tokenizer, const ChatPrompt& prompt);

  Delta push(Token token);
  // Gives U+FFFD if a character is unfinished.
  Delta finish();
  // The reply so far, to add to the chat.
  [[nodiscard]] const Message& message() const { return message_; }

 private:
  enum class Part { kContent, kReasoning, kHeader, kHeaderLine };

  // Follows the markers, and says whether the token is text of the reply.
  bool follow(Token token);
  Delta add(std::string text);

  Tokenizer tokenizer_;
  TextStream characters_;
  Message message_{.role = "assistant"};
  Part part_ = Part::kContent;
  std::string header_;
  bool is_first_ = true, follows_marker_ = false;
  size_t held_newlines_ = 0;
};

}  // namespace quern
