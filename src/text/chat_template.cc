#include <algorithm>
#include <array>

#include "quern/chat.h"
#include "quern/error.h"
#include "text/jinja/read_json.h"
#include "text/jinja/template.h"
#include "text/tokenizer_tables.h"

namespace quern {
namespace {

using jinja::Kind;
using jinja::List;
using jinja::Mapping;
using jinja::Text;
using jinja::Value;

Text from_message(std::string_view text) { return Text(text, Origin::kMessage); }

Value read_as(Kind kind, std::string_view json, std::string_view what) {
  Value value = jinja::read_json(json, what);
  if (!value.is(kind)) jinja::fail("{} must be a JSON {}", what, kind == Kind::kList ? "array" : "object");
  return value;
}

size_t bytes_of(std::span<const Message> messages, const ChatOptions& options) {
  constexpr size_t kFramingBytes = 32;
  size_t bytes = options.tools.size() + options.variables.size();
  for (const Message& message : messages) {
    bytes += kFramingBytes + message.role.size() + message.content.size() + message.reasoning.size() +
             message.tool_call_id.size() + message.name.size();
    for (const auto& [id, name, arguments] : message.tool_calls)
      bytes += kFramingBytes + id.size() + name.size() + arguments.size();
  }
  return bytes;
}

Mapping to_mapping(const ToolCall& call) {
  Mapping function, mapping;
  function.set("name", from_message(call.name));
  function.set("arguments", read_as(Kind::kMapping, call.arguments.empty() ? "{}" : call.arguments,
                                    fmt::format("the arguments of a call of {:.100}", call.name)));
  if (!call.id.empty()) mapping.set("id", from_message(call.id));
  mapping.set("type", Text("function"));
  mapping.set("function", std::move(function));
  return mapping;
}

Mapping to_mapping(const Message& message, std::string_view role) {
  // Some templates make a control token of the role, as in '<|' + role + '|>'.
  constexpr std::array<std::string_view, 5> kRoles = {"system", "developer", "user", "assistant", "tool"};
  const bool is_known = std::find(kRoles.begin(), kRoles.end(), role) != kRoles.end();
  Mapping mapping;
  mapping.set("role", is_known ? Text(role) : from_message(role));
  mapping.set("content", from_message(message.content));
  for (const auto& [key, text] : {std::pair("reasoning_content", &message.reasoning),
                                  {"thinking", &message.reasoning},
                                  {"tool_call_id", &message.tool_call_id},
                                  {"name", &message.name}}) {
    if (!text->empty()) mapping.set(key, from_message(*text));
  }
  List calls;
  for (const ToolCall& call : message.tool_calls) calls.push(to_mapping(call));
  if (calls.size() > 0) mapping.set("tool_calls", calls);
  return mapping;
}

Value tools_of(const ChatOptions& options) {
  const Value tools = options.tools.empty() ? Value() : read_as(Kind::kList, options.tools, "the tools");
  return tools.is_true() ? tools : Value::none();
}

template <class Work>
auto blaming_the_template(const Work& work) try {
  return work();
} catch (const Error& error) {
  jinja::fail("chat template: {}", error.what());
}

}  // namespace

class ChatTemplate::Parsed {
 public:
  Parsed(const Tokenizer& tokenizer, std::string_view source)
      : tables_(tokenizer.tables_),
        template_(blaming_the_template([&] { return jinja::Template(source); })),
        knows_developer_(source.find("developer") != std::string::npos) {
    for (Token token = 0; token < std::ssize(tables_->types); ++token) {
      const std::string_view piece = tokenizer.piece(token);
      is_reserved_.push_back(tables_->types[token] != TokenType::kUserDefined || tables_->markers.contains(token) ||
                             piece.starts_with("<|") || piece.ends_with("|>"));
    }
    // Files give markers such as <tool_call> the type that others give runs of spaces and HTML tags.
    for (LiteralTokens::Match match; !source.empty(); source.remove_prefix(match.start + match.length)) {
      match = tables_->literals.find(source, [](const auto&) { return true; });
      if (match.length > 0 && (source[match.start] == '<' || source[match.start] == '['))
        is_reserved_[match.token] = true;
    }
  }

  [[nodiscard]] ChatPrompt render(std::span<const Message> messages, const Value& tools,
                                  const ChatOptions& options) const {
    const Mapping variables = variables_for(messages, tools, options);
    const Text text = blaming_the_template([&] { return template_.render(variables); });
    const auto allows = [&](const LiteralTokens::Match& match) {
      const auto origins = std::span(text.origins()).subspan(match.start, match.length);
      return !is_reserved_[match.token] || std::find(origins.begin(), origins.end(), Origin::kMessage) == origins.end();
    };
    return {std::string(text.bytes()), tables_->encode(text.bytes(), allows, /*add_bos=*/true)};
  }

 private:
  [[nodiscard]] Mapping variables_for(std::span<const Message> messages, const Value& tools,
                                      const ChatOptions& options) const {
    Mapping variables;
    for (const auto& [name, spelling] : tables_->named_spellings) variables.set(name, Text(spelling));
    variables.set("documents", Value::none());
    if (!options.variables.empty()) {
      const Value given = read_as(Kind::kMapping, options.variables, "the template's variables");
      for (const auto& [name, value] : given.as_mapping().entries()) variables.set(name, value);
    }
    List turns;
    for (const Message& message : messages) {
      // Many templates would drop a role that they don't know, without a word.
      turns.push(to_mapping(message, message.role == "developer" && !knows_developer_ ? "system" : message.role));
    }
    variables.set("messages", turns);
    variables.set("tools", tools);
    variables.set("add_generation_prompt", Value::boolean(options.add_generation_prompt));
    if (options.thinking) variables.set("enable_thinking", Value::boolean(*options.thinking));
    return variables;
  }

  std::shared_ptr<const Tokenizer::Tables> tables_;
  jinja::Template template_;
  bool knows_developer_;
  std::vector<bool> is_reserved_;  // for each literal token, whether only the template may spell it
};

ChatTemplate::ChatTemplate(const Tokenizer& tokenizer) {
  if (tokenizer.chat_template().empty()) throw Error("the model has no chat template");
  usual_ = std::make_shared<Parsed>(tokenizer, tokenizer.chat_template());
  const std::string& for_tools = tokenizer.tables_->tool_template;
  with_tools_ = for_tools.empty() ? usual_ : std::make_shared<Parsed>(tokenizer, for_tools);
}

ChatTemplate::ChatTemplate(const Tokenizer& tokenizer, std::string_view source)
    : usual_(std::make_shared<Parsed>(tokenizer, source)), with_tools_(usual_) {}

ChatPrompt ChatTemplate::render(std::span<const Message> messages, const ChatOptions& options) const {
  if (messages.empty()) throw Error("a chat needs a message");
  jinja::start_budget(bytes_of(messages, options));
  const Value tools = tools_of(options);
  return (tools.is_true() ? with_tools_ : usual_)->render(messages, tools, options);
}

}  // namespace quern
