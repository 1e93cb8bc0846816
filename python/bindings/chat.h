// Chats as Python gives them: lists and dictionaries in the form of OpenAI's API.
#pragma once

#include "arrays.h"
#include "quern/chat.h"

namespace quern::python {

using Objects = Hinted<nb::detail::const_name("Objects")>;
using Object = Hinted<nb::detail::const_name("Object")>;

// Called with the GIL, which it releases while it renders.
ChatPrompt render_chat(const ChatTemplate& chat_template, const Objects& messages, const Objects& tools,
                       const Object& variables, std::optional<bool> thinking, bool add_generation_prompt);

}  // namespace quern::python
