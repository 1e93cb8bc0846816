#include "quern/chat.h"
#include "quern/error.h"
#include "text/jinja/print.h"
#include "text/jinja/read_json.h"

namespace quern {
namespace {

using jinja::Kind;
using jinja::Value;

// Undefined if it is missing or null.
Value member(const Value& object, std::string_view key) {
  const Value* found = object.as_mapping().find(key);
  return found == nullptr || found->is_absent() ? Value() : *found;
}

std::string string_at(const Value& object, std::string_view key, bool is_required = false) {
  const Value value = member(object, key);
  if (value.is_absent() && !is_required) return "";
  if (!value.is(Kind::kString)) jinja::fail("its '{}' must be a string", key);
  return std::string(value.bytes());
}

std::string content_of(const Value& message) {
  const Value parts = member(message, "content");
  if (!parts.is(Kind::kList)) return string_at(message, "content");
  std::string content;
  for (const Value& part : parts.items()) {
    const std::string type = string_at(part, "type", true);
    if (type != "text") jinja::fail("content of the type '{:.40}' isn't supported, only text", type);
    content += string_at(part, "text", true) + '\n';
  }
  if (!content.empty()) content.pop_back();
  return content;
}

ToolCall tool_call_of(const Value& call) {
  const Value function = member(call, "function").is_absent() ? call : member(call, "function");
  const Value arguments = member(function, "arguments");
  return {.id = string_at(call, "id"),
          .name = string_at(function, "name", true),
          .arguments = arguments.is(Kind::kMapping) ? std::string(to_json(arguments).bytes())
                                                    : string_at(function, "arguments")};
}

Message message_of(const Value& given) {
  Message message{.role = string_at(given, "role", true),
                  .content = content_of(given),
                  .tool_call_id = string_at(given, "tool_call_id"),
                  .name = string_at(given, "name")};
  for (const char* key : {"reasoning_content", "thinking", "reasoning"}) {
    if (message.reasoning.empty()) message.reasoning = string_at(given, key);
  }
  for (const Value& call : member(given, "tool_calls").items()) message.tool_calls.push_back(tool_call_of(call));
  return message;
}

}  // namespace

std::vector<Message> parse_messages(std::string_view json) {
  jinja::start_budget(json.size());
  const Value given = jinja::read_json(json, "the messages");
  if (!given.is(Kind::kList)) throw Error("the messages must be a JSON array");
  std::vector<Message> messages;
  try {
    for (const Value& message : given.items()) messages.push_back(message_of(message));
  } catch (const Error& error) {
    jinja::fail("messages[{}]: {}", messages.size(), error.what());
  }
  return messages;
}

}  // namespace quern
