// Values as text. Each byte of a string keeps its origin, escaped or not.
#pragma once

#include "text/jinja/value.h"

namespace quern::jinja {

// Python's str().
void print(const Value& value, Text& output);
Text to_text(const Value& value);
Text joined(const List& items, const Text& separator);

// The filter `tojson`, which is Python's json.dumps(value, ensure_ascii=False, indent, separators, sort_keys).
Text to_json(const Value& value, const Arguments& options = {});

// `pattern % values`, with %s, %d and %r.
Text percent_formatted(const Text& pattern, const Value& values);
// `pattern.format(...)`, with fields that are empty, numbers or names.
Text brace_formatted(const Text& pattern, const Arguments& arguments);

// Ordered by their keys. Equal ones keep their order.
List sorted(const List& items, const std::function<Value(const Value&)>& key, bool reverse = false);

}  // namespace quern::jinja
