#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "text/jinja/builtins.h"
#include "text/jinja/print.h"

namespace quern::jinja {
namespace {

using Wide = __int128;

Value narrowed(Wide number) {
  if (number != static_cast<int64_t>(number)) fail("an integer grows past 64 bits");
  return Value::integer(static_cast<int64_t>(number));
}

bool are_whole(const Value& left, const Value& right) { return left.is_whole() && right.is_whole(); }
Wide wide(const Value& value) { return value.as_integer(); }

double divisor(const Value& value) {
  if (value.as_real() == 0) fail("a division by zero");
  return value.as_real();
}

Value subtract(const Value& left, const Value& right) {
  return are_whole(left, right) ? narrowed(wide(left) - wide(right)) : Value::real(left.as_real() - right.as_real());
}

Value repeated(const Value& value, int64_t times) {
  if (!value.is_true()) return value;
  if (value.is(Kind::kString)) {
    Text text;
    for (int64_t i = 0; i < times; ++i) text.append(value.as_text());
    return text;
  }
  List items;
  for (int64_t i = 0; i < times; ++i) {
    for (const Value& item : value.items()) items.push(item);
  }
  return {items, value.kind()};
}

Value multiply(const Value& left, const Value& right) {
  if (left.is(Kind::kString) || left.is_array()) return repeated(left, right.as_integer());
  if (right.is(Kind::kString) || right.is_array()) return repeated(right, left.as_integer());
  return are_whole(left, right) ? narrowed(wide(left) * wide(right)) : Value::real(left.as_real() * right.as_real());
}

Value divide(const Value& left, const Value& right) { return Value::real(left.as_real() / divisor(right)); }

// It has the divisor's sign.
Value remainder(const Value& left, const Value& right) {
  if (left.is(Kind::kString)) return percent_formatted(left.as_text(), right);
  const bool is_negative = divisor(right) < 0;
  const Value rest = are_whole(left, right) ? narrowed(wide(left) % wide(right))
                                            : Value::real(std::fmod(left.as_real(), right.as_real()));
  return rest.is_true() && (rest.as_real() < 0) != is_negative ? add(rest, right) : rest;
}

Value floor_divide(const Value& left, const Value& right) {
  if (are_whole(left, right)) {
    const Wide multiple = wide(left) - wide(remainder(left, right));
    return narrowed(multiple / wide(right));
  }
  return Value::real(std::round((left.as_real() - remainder(left, right).as_real()) / right.as_real()));
}

Value power(const Value& left, const Value& right) {
  if (!are_whole(left, right) || wide(right) < 0) return Value::real(std::pow(left.as_real(), right.as_real()));
  spend(right.as_integer());
  Value result = Value::integer(1);
  for (int64_t i = 0; i < right.as_integer(); ++i) result = multiply(result, left);
  return result;
}

Value concatenate(const Value& left, const Value& right) {
  Text text;
  print(left, text);
  print(right, text);
  return text;
}

bool contains(const Value& container, const Value& wanted) {
  if (container.is(Kind::kString)) return find(container.bytes(), wanted.bytes()) != std::string::npos;
  if (container.is(Kind::kMapping)) return container.as_mapping().find(wanted) != nullptr;
  for (const Value& item : container.items()) {
    if (item == wanted) return true;
  }
  return false;
}

int64_t steps_between(Wide start, Wide stop, Wide step) {
  if (step == 0) fail("a step of zero");
  return narrowed(std::max<Wide>((stop - start + step + (step > 0 ? -1 : 1)) / step, 0)).as_integer();
}

Value field_of(const Value& value, std::string_view name) {
  if (value.is(Kind::kUndefined)) value.fail_as_not("a mapping");
  if (value.is(Kind::kLoop)) return value.as_loop().attribute(name);
  if (!value.is(Kind::kNamespace)) return find_method(value, name);
  const Value* field = value.as_namespace().find(name);
  return field != nullptr ? *field : Value();
}

}  // namespace

Operator find_operator(std::string_view symbol) {
  using Side = const Value&;
  static constexpr std::pair<std::string_view, Operator> kOperators[] = {
      {"+", add},
      {"-", subtract},
      {"*", multiply},
      {"/", divide},
      {"//", floor_divide},
      {"%", remainder},
      {"**", power},
      {"~", concatenate},
      {"==", [](Side left, Side right) { return Value::boolean(left == right); }},
      {"!=", [](Side left, Side right) { return Value::boolean(left != right); }},
      {"<", [](Side left, Side right) { return Value::boolean(left < right); }},
      {">", [](Side left, Side right) { return Value::boolean(right < left); }},
      {"<=", [](Side left, Side right) { return Value::boolean(left < right || left == right); }},
      {">=", [](Side left, Side right) { return Value::boolean(right < left || left == right); }},
      {"in", [](Side left, Side right) { return Value::boolean(contains(right, left)); }},
      {"not in", [](Side left, Side right) { return Value::boolean(!contains(right, left)); }},
  };
  return look_up(kOperators, symbol);
}

Value add(const Value& left, const Value& right) {
  if (left.is(Kind::kString) && right.is(Kind::kString)) {
    if (!left.is_markup() && !right.is_markup()) return concatenate(left, right);
    Text text;
    for (const Value* side : {&left, &right})
      text.append(side->is_markup() ? side->as_text() : html_escaped(side->as_text()));
    return Value::markup(std::move(text));
  }
  if (left.is(Kind::kString)) right.fail_as_not("a string");
  if (left.is_array()) {
    if (right.kind() != left.kind()) right.fail_as_not(left.is(Kind::kList) ? "a list" : "a tuple");
    List items;
    for (const Value* side : {&left, &right}) {
      for (const Value& item : side->items()) items.push(item);
    }
    return {items, left.kind()};
  }
  return are_whole(left, right) ? narrowed(wide(left) + wide(right)) : Value::real(left.as_real() + right.as_real());
}

Value negated(const Value& value) { return value.is_whole() ? narrowed(-wide(value)) : Value::real(-value.as_real()); }

int64_t length_of(const Value& value) {
  if (value.is(Kind::kString)) return static_cast<int64_t>(count_characters(value.bytes()));
  if (value.is(Kind::kMapping)) return std::ssize(value.as_mapping().entries());
  if (value.is(Kind::kGenerator)) value.fail_as_not("a list");
  return value.items().size();
}

Value attribute_of(const Value& value, std::string_view name) {
  Value field = field_of(value, name);
  const Value* item = field.is(Kind::kUndefined) && value.is(Kind::kMapping) ? value.as_mapping().find(name) : nullptr;
  return item != nullptr ? *item : field;
}

Value item_of(const Value& value, const Value& key) {
  if (value.is(Kind::kMapping)) {
    if (const Value* item = value.as_mapping().find(key)) return *item;
  }
  if (key.is_whole() && (value.is_array() || value.is(Kind::kString))) {
    const int64_t index = key.as_integer() + (key.as_integer() < 0 ? length_of(value) : 0);
    if (index < 0) return {};
    if (value.is_array()) return index < length_of(value) ? value.items()[index] : Value();
    const size_t at = skip_characters(value.bytes(), index);
    return at < value.bytes().size() ? value.as_text().part(at, at + character_at(value.bytes(), at).length) : Value();
  }
  return field_of(value, key.is(Kind::kString) ? key.bytes() : "");
}

Value slice_of(const Value& value, const Value& start, const Value& stop, const Value& step) {
  if (!value.is_array() && !value.is(Kind::kString)) value.fail_as_not("a list or a string");
  const int64_t size = length_of(value), stride = step.is(Kind::kNone) ? 1 : step.as_integer();
  const int64_t lowest = stride < 0 ? -1 : 0, highest = lowest + size;
  const auto bound = [&](const Value& given, bool is_high) {
    if (given.is(Kind::kNone)) return is_high ? highest : lowest;
    return std::clamp(given.as_integer() + (given.as_integer() < 0 ? size : 0), lowest, highest);
  };
  const int64_t first = bound(start, stride < 0), count = steps_between(first, bound(stop, stride > 0), stride);
  if (value.is_array()) return {value.items().slice(first, stride, count), value.kind()};
  if (stride == 1) {
    const size_t at = skip_characters(value.bytes(), first);
    return value.as_text().part(at, at + skip_characters(value.bytes().substr(at), count));
  }
  return joined(value.items().slice(first, stride, count), {});
}

Value range_of(const Arguments& arguments) {
  constexpr int64_t kMaxRange = 100'000;  // as in Jinja's sandbox
  const bool has_start = arguments.positional.size() > 1;
  const int64_t start = has_start ? arguments.get(0).as_integer() : 0,
                stop = arguments.get(has_start ? 1 : 0).as_integer();
  const int64_t step = arguments.get(2, {}, Value::integer(1)).as_integer(), size = steps_between(start, stop, step);
  if (size > kMaxRange) fail("a range has more than the limit of {} numbers", kMaxRange);
  narrowed(2 * (Wide{stop} - start));  // so that no slice of it overflows
  return List::range(start, step, size);
}

}  // namespace quern::jinja
