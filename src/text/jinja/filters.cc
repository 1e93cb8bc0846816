// Filters, and the tests of `is`.
#include <charconv>
#include <cmath>
#include <cstdlib>

#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"

namespace quern::jinja {
namespace {

using Self = const Value&;
using Given = const Arguments&;
using Entry = std::pair<std::string_view, Builtin>;
constexpr size_t kByName = std::string::npos;

Value call_method(Self self, std::string_view name, Given given = {}) { return find_method(self, name).call(given); }

// Follows a path such as "function.name" or "calls.0". An absent path gives the item itself.
Value along(Value item, const Value& path, const Value& fallback = {}) {
  const auto step = [&](const Value& key) {
    item = item_of(item, key);
    if (item.is(Kind::kUndefined) && !fallback.is_absent()) item = fallback;
  };
  if (!path.is_absent() && !path.is(Kind::kString)) step(path);
  if (!path.is(Kind::kString)) return item;
  for (const Value& part : call_method(path, "split", {{Text(".")}}).items()) {
    int64_t index = 0;
    const auto [end, error] = std::from_chars(part.bytes().begin(), part.bytes().end(), index);
    step(error == std::errc() && end == part.bytes().end() ? Value::integer(index) : part);
  }
  return item;
}

List mapped_along(Self self, const Value& path) {
  List values;
  for (const Value& item : self.items()) values.push(along(item, path));
  return values;
}

// What items are compared by. The argument `case_sensitive` is at `position`, with `attribute` after it.
std::function<Value(const Value&)> key_of(Given given, size_t position, const Value& path = {}) {
  return [has_case = given.get(position, "case_sensitive").is_true(),
          path = path.is_absent() ? given.get(position + 1, "attribute") : path](const Value& item) -> Value {
    const Value key = along(item, path);
    return key.is(Kind::kString) && !has_case ? lower(key.as_text()) : key;
  };
}

Value dictsort(Self self, Given given) {
  const Value column = Value::integer(given.get(1, "by") == Text("value") ? 1 : 0);
  return sorted(self.as_mapping().pairs(), key_of(given, 0, column), given.get(2, "reverse").is_true());
}

template <bool Least>
Value extreme(Self self, Given given) {
  const List ordered = sorted(self.items(), key_of(given, 0), !Least);
  return ordered.size() > 0 ? ordered[0] : Value();
}

Value unique(Self self, Given given) {
  const auto key = key_of(given, 0);
  Mapping seen;
  List kept;
  for (const Value& item : self.items()) {
    seen.set(key(item), {});
    if (std::ssize(seen.entries()) > kept.size()) kept.push(item);
  }
  return {kept, Kind::kGenerator};
}

Value sum(Self self, Given given) {
  Value total = given.get(1, "start", Value::integer(0));
  for (const Value& item : mapped_along(self, given.get(0, "attribute"))) total = add(total, item);
  return total;
}

Builtin required(Builtin (*finder)(std::string_view), const Value& name) {
  const Builtin found = finder(name.bytes());
  if (found == nullptr) fail("the filter or test '{}' isn't supported", name.bytes());
  return found;
}

Value map(Self self, Given given) {
  List results;
  if (!self.is_true()) return {results, Kind::kGenerator};
  const Arguments rest = given.without_first(1);
  for (const Value& item : self.items()) {
    if (given.positional.empty()) {
      results.push(along(item, given.get(kByName, "attribute"), given.get(kByName, "default")));
    } else {
      thread_local int depth = 0;  // a character is a list of itself, so map('map', 'map', ...) never runs out
      const Level level(depth, kMaxNesting);
      results.push(required(find_filter, given.get(0))(item, rest));
    }
  }
  return {results, Kind::kGenerator};
}

template <bool Kept, size_t Paths>
Value select(Self self, Given given) {
  List kept;
  if (!self.is_true()) return {kept, Kind::kGenerator};
  const Builtin test = given.positional.size() > Paths ? required(find_test, given.get(Paths)) : nullptr;
  const Arguments rest = given.without_first(Paths + 1);
  for (const Value& item : self.items()) {
    const Value tested = Paths > 0 ? along(item, given.get(0)) : item;
    if ((test != nullptr ? test(tested, rest) : tested).is_true() == Kept) kept.push(item);
  }
  return {kept, Kind::kGenerator};
}

Value reverse(Self self, Given /*given*/) {
  const Value none = Value::none();
  const Value reversed = slice_of(self.is(Kind::kString) ? self : self.items(), none, none, Value::integer(-1));
  return self.is(Kind::kString) ? reversed : Value(reversed.items(), Kind::kGenerator);
}

template <int64_t Index>
Value item_at(Self self, Given /*given*/) {
  return item_of(self.is(Kind::kString) ? self : self.items(), Value::integer(Index));
}

Value or_default(Self self, Given given) {
  const bool is_missing = self.is(Kind::kUndefined) || (given.get(1, "boolean").is_true() && !self.is_true());
  return is_missing ? given.get(0, "default_value", Text()) : self;
}

Value indent(Self self, Given given) {
  const Value width = given.get(0, "width", Value::integer(4));
  const Text margin = (width.is(Kind::kString) ? width : find_operator("*")(Text(" "), width)).as_text();
  const List lines = call_method(add(self.as_text(), Text("\n")), "splitlines").items();
  Text text;
  for (int64_t i = 0; i < lines.size(); ++i) {
    if (i > 0) text.append("\n");
    if (i == 0 ? given.get(1, "first").is_true() : lines[i].is_true() || given.get(2, "blank").is_true())
      text.append(margin);
    text.append(lines[i].as_text());
  }
  return text;
}

Value to_float(Self self, Given given) {
  if (self.is_number() || self.is(Kind::kUndefined)) return Value::real(self.as_real());
  const std::string digits(self.is(Kind::kString) ? stripped(self.as_text()).bytes() : "");
  spend(digits.size());
  char* end = nullptr;
  const double number = std::strtod(digits.c_str(), &end);
  const bool is_number =
      !digits.empty() && end == digits.data() + digits.size() && digits.find('x') == std::string::npos;
  return is_number ? Value::real(number) : given.get(0, "default", Value::real(0));
}

Value to_integer(Self self, Given given) {
  if (self.is_whole()) return Value::integer(self.as_integer());
  if (self.is(Kind::kString)) {
    const int64_t base = given.get(1, "base", Value::integer(10)).as_integer();
    if (base < 2 || base > 36) fail("the base {} isn't supported", base);
    const Text digits = stripped(self.as_text());
    int64_t number = 0;
    const auto [end, error] =
        std::from_chars(digits.bytes().begin(), digits.bytes().end(), number, static_cast<int>(base));
    if (error == std::errc() && end == digits.bytes().end()) return Value::integer(number);
  }
  const double number = to_float(self, {{Value::real(NAN)}}).as_real();
  if (std::isnan(number)) return given.get(0, "default", Value::integer(0));
  if (std::abs(number) >= 0x1p63) fail("an integer grows past 64 bits");
  return Value::integer(static_cast<int64_t>(number));
}

Value round(Self self, Given given) {
  constexpr int64_t kMostDigits = 300;
  const int64_t digits = given.get(0, "precision", Value::integer(0)).as_integer();
  if (digits < 0 || digits > kMostDigits) fail("a precision of {} isn't supported", digits);
  const Value method = given.get(1, "method");
  if (const bool is_up = method == Text("ceil"); is_up || method == Text("floor")) {
    const double scale = std::pow(10.0, digits), scaled = self.as_real() * scale;
    return Value::real((is_up ? std::ceil(scaled) : std::floor(scaled)) / scale);
  }
  return self.is_whole() ? self : to_float(Text(fmt::format("{:.{}f}", self.as_real(), digits)), {});
}

Value replace(Self self, Given given) {
  const Value count = given.get(2, "count");
  return replaced(to_text(self), to_text(given.get(0, "old")).bytes(), to_text(given.get(1, "new")),
                  count.is_absent() ? -1 : count.as_integer());
}

Value format(Self self, Given given) {
  List values;
  for (const Value& value : given.positional) values.push(value);
  return percent_formatted(to_text(self), {values, Kind::kTuple});
}

Value as_string(Self self, Given /*given*/) { return self.is(Kind::kString) ? self : to_text(self); }
Value length(Self self, Given /*given*/) { return Value::integer(length_of(self)); }
Value escape(Self self, Given /*given*/) {
  return self.is_markup() ? self : Value::markup(html_escaped(to_text(self)));
}
bool is_in_title(char32_t code) {
  return !is_space(code) && std::u32string_view(U"-({[<").find(code) == std::string::npos;
}

constexpr Entry kFilters[] = {
    {"abs", [](Self self, Given) { return self.as_real() < 0 ? negated(self) : self; }},
    {"capitalize", [](Self self, Given) -> Value { return capitalized(to_text(self)); }},
    {"count", length},
    {"d", or_default},
    {"default", or_default},
    {"dictsort", dictsort},
    {"e", escape},
    {"escape", escape},
    {"first", item_at<0>},
    {"float", to_float},
    {"format", format},
    {"indent", indent},
    {"int", to_integer},
    {"items",
     [](Self self, Given) {
       return Value(self.is(Kind::kUndefined) ? List() : self.as_mapping().pairs(), Kind::kGenerator);
     }},
    {"join",
     [](Self self, Given given) -> Value {
       return joined(mapped_along(self, given.get(1, "attribute")), to_text(given.get(0, "d")));
     }},
    {"last", item_at<-1>},
    {"length", length},
    {"list", [](Self self, Given) -> Value { return self.items(); }},
    {"lower", [](Self self, Given) -> Value { return lower(to_text(self)); }},
    {"map", map},
    {"max", extreme<false>},
    {"min", extreme<true>},
    {"reject", select<false, 0>},
    {"rejectattr", select<false, 1>},
    {"replace", replace},
    {"reverse", reverse},
    {"round", round},
    {"safe", [](Self self, Given) { return Value::markup(to_text(self)); }},
    {"select", select<true, 0>},
    {"selectattr", select<true, 1>},
    {"sort",
     [](Self self, Given given) -> Value {
       return sorted(self.items(), key_of(given, 1), given.get(0, "reverse").is_true());
     }},
    {"string", as_string},
    {"sum", sum},
    {"title", [](Self self, Given) -> Value { return titled(to_text(self), is_in_title); }},
    {"tojson", [](Self self, Given given) -> Value { return to_json(self, given); }},
    {"trim",
     [](Self self, Given given) { return call_method(as_string(self, {}), "strip", {{given.get(0, "chars")}}); }},
    {"unique", unique},
    {"upper", [](Self self, Given) -> Value { return upper(to_text(self)); }},
};

template <Kind... Kinds>
Value is_one_of(Self self, Given /*given*/) {
  return Value::boolean((self.is(Kinds) || ...));
}

template <char... Symbol>
Value compares(Self self, Given given) {
  constexpr char kSymbol[] = {Symbol..., 0};
  return find_operator(kSymbol)(self, given.get(0));
}

Value leaves(Self self, const Value& divisor, int64_t rest) {
  return Value::boolean(find_operator("%")(self, divisor) == Value::integer(rest));
}

using enum Kind;

constexpr Entry kTests[] = {
    {"!=", compares<'!', '='>},
    {"<", compares<'<'>},
    {"<=", compares<'<', '='>},
    {"==", compares<'=', '='>},
    {">", compares<'>'>},
    {">=", compares<'>', '='>},
    {"boolean", is_one_of<kBoolean>},
    {"callable", is_one_of<kFunction, kLoop, kUndefined>},
    {"defined", [](Self self, Given) { return Value::boolean(!self.is(kUndefined)); }},
    {"divisibleby", [](Self self, Given given) { return leaves(self, given.get(0, "num"), 0); }},
    {"eq", compares<'=', '='>},
    {"equalto", compares<'=', '='>},
    {"even", [](Self self, Given) { return leaves(self, Value::integer(2), 0); }},
    {"false", [](Self self, Given) { return Value::boolean(self.is_same(Value::boolean(false))); }},
    {"float", is_one_of<kFloat>},
    {"ge", compares<'>', '='>},
    {"greaterthan", compares<'>'>},
    {"gt", compares<'>'>},
    {"in", compares<'i', 'n'>},
    {"integer", is_one_of<kInteger>},
    {"iterable", is_one_of<kUndefined, kString, kList, kTuple, kMapping, kGenerator, kLoop>},
    {"le", compares<'<', '='>},
    {"lessthan", compares<'<'>},
    {"lower", [](Self self, Given) { return call_method(to_text(self), "islower"); }},
    {"lt", compares<'<'>},
    {"mapping", is_one_of<kMapping>},
    {"ne", compares<'!', '='>},
    {"none", is_one_of<kNone>},
    {"number", is_one_of<kBoolean, kInteger, kFloat>},
    {"odd", [](Self self, Given) { return leaves(self, Value::integer(2), 1); }},
    {"sameas", [](Self self, Given given) { return Value::boolean(self.is_same(given.get(0))); }},
    {"sequence", is_one_of<kUndefined, kString, kList, kTuple, kMapping>},
    {"string", is_one_of<kString>},
    {"true", [](Self self, Given) { return Value::boolean(self.is_same(Value::boolean(true))); }},
    {"undefined", is_one_of<kUndefined>},
    {"upper", [](Self self, Given) { return call_method(to_text(self), "isupper"); }},
};

}  // namespace

Builtin find_filter(std::string_view name) { return look_up(kFilters, name); }
Builtin find_test(std::string_view name) { return look_up(kTests, name); }

}  // namespace quern::jinja
