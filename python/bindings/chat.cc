#include "chat.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"

namespace quern::python {
namespace {

using namespace nb::literals;

std::string json_of(nb::handle value) {
  if (value.is_none()) return "";
  return nb::cast<std::string>(nb::module_::import_("json").attr("dumps")(value));
}

void construct(ChatTemplate* self, const std::filesystem::path& model, const std::optional<std::string>& source) {
  const nb::gil_scoped_release released;
  const Tokenizer tokenizer(model, check_signals_on_progress);
  new (self) ChatTemplate(source ? ChatTemplate(tokenizer, *source) : ChatTemplate(tokenizer));
}

}  // namespace

ChatPrompt render_chat(const ChatTemplate& chat_template, const Objects& messages, const Objects& tools,
                       const Object& variables, std::optional<bool> thinking, bool add_generation_prompt) {
  const ChatOptions options{json_of(tools), json_of(variables), thinking, add_generation_prompt};
  const std::string json = json_of(messages);
  const nb::gil_scoped_release released;
  return chat_template.render(parse_messages(json), options);
}

void bind_chat(nb::module_& module) {
  nb::class_<ChatPrompt>(module, "ChatPrompt", "A chat as the model reads it.")
      .def_ro("text", &ChatPrompt::text, "To look at: tokenizing it again would let messages spell control tokens.")
      .def_ro("tokens", &ChatPrompt::tokens);
  nb::class_<ChatTemplate>(module, "ChatTemplate", "A Jinja template that turns messages into a prompt.")
      .def("__init__", construct, "model"_a, or_none("source"),
           "Reads only the model's vocabulary, and its template unless `source` is another.")
      .def("render", render_chat, "messages"_a, nb::kw_only(), or_none("tools"), or_none("variables"),
           or_none("thinking"), "add_generation_prompt"_a = true, "Nothing in the arguments becomes a control token.");
}

}  // namespace quern::python
