// What Jinja and transformers give a template.
#pragma once

#include "text/jinja/value.h"

namespace quern::jinja {

// A filter, a test or a method.
using Builtin = Value (*)(const Value& subject, const Arguments& arguments);

// Null if there is none.
Builtin find_filter(std::string_view name);
Builtin find_test(std::string_view name);
// Bound to its subject. Undefined if there is none.
Value find_method(const Value& subject, std::string_view name);
Value find_global(std::string_view name);

// Python's dict(...).
Mapping mapping_of(const Arguments& arguments);

template <class Entry, size_t Size>
auto look_up(const Entry (&table)[Size], std::string_view name) -> decltype(table[0].second) {
  for (const auto& [key, found] : table) {
    if (key == name) return found;
  }
  return nullptr;
}

}  // namespace quern::jinja
