#pragma once

#include "text/jinja/value.h"

namespace quern::jinja {

// Keeps the order of keys. Every string, keys too, counts as a message's. An error names the text as `what`.
Value read_json(std::string_view text, std::string_view what);

}  // namespace quern::jinja
