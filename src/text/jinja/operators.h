// Python's operators, and Jinja's two ways to look inside a value.
#pragma once

#include "text/jinja/value.h"

namespace quern::jinja {

using Operator = Value (*)(const Value& left, const Value& right);

// For a symbol such as "//", "~", "<=" or "not in". Null if there is none.
Operator find_operator(std::string_view symbol);

Value add(const Value& left, const Value& right);
Value negated(const Value& value);
int64_t length_of(const Value& value);

// `value.name` prefers a method to an item, and `value[key]` an item to a method.
Value attribute_of(const Value& value, std::string_view name);
Value item_of(const Value& value, const Value& key);
// Any of the three may be none.
Value slice_of(const Value& value, const Value& start, const Value& stop, const Value& step);
Value range_of(const Arguments& arguments);

}  // namespace quern::jinja
