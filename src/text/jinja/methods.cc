// The methods of strings, lists and mappings that don't change them, and the global functions.
#include <array>
#include <ctime>

#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"

namespace quern::jinja {
namespace {

using Self = const Value&;
using Given = const Arguments&;
using Entry = std::pair<std::string_view, Builtin>;
constexpr size_t kNowhere = std::string::npos;

template <bool Left, bool Right>
Value strip(Self self, Given given) {
  const Value wanted = given.get(0);
  const Text* characters = wanted.is_absent() ? nullptr : &wanted.as_text();
  return self.as_text().part(Left ? stripped_start(self.bytes(), characters) : 0,
                             Right ? stripped_end(self.bytes(), characters) : kNowhere);
}

int64_t most_splits(Given given) { return given.get(1, "maxsplit", Value::integer(-1)).as_integer(); }

std::string_view separator_of(const Value& separator) {
  if (separator.bytes().empty()) fail("a separator is empty");
  return separator.bytes();
}

Value split_at_spaces(const Text& text, int64_t most) {
  List words;
  const std::string_view bytes = text.bytes();
  spend(bytes.size());
  for (size_t start = 0, end = 0; (start = end + stripped_start(bytes.substr(end))) < bytes.size();) {
    end = words.size() == most ? bytes.size() : start;
    while (end < bytes.size() && !is_space(character_at(bytes, end).code)) end += character_at(bytes, end).length;
    words.push(text.part(start, end));
  }
  return words;
}

Value split(Self self, Given given) {
  const Value separator = given.get(0, "sep");
  const int64_t most = most_splits(given);
  if (separator.is_absent()) return split_at_spaces(self.as_text(), most);
  List parts;
  for (size_t start = 0, end = 0; end != kNowhere; start = end + separator.bytes().size()) {
    end = parts.size() == most ? kNowhere : find(self.bytes(), separator_of(separator), start);
    parts.push(self.as_text().part(start, end));
  }
  return parts;
}

size_t find_last(std::string_view text, std::string_view wanted) {
  for (size_t at = text.size() + 1; at-- > 0;) {
    spend_on_bytes(wanted.size());
    if (text.substr(at).starts_with(wanted)) return at;
  }
  return kNowhere;
}

Value rsplit(Self self, Given given) {
  const Value separator = given.get(0, "sep");
  const int64_t most = most_splits(given);
  if (separator.is_absent() && most < 0) return split(self, given);
  List parts;
  for (size_t end = self.bytes().size(), at = 0; at != kNowhere; end = at) {
    at = parts.size() == most ? kNowhere : find_last(self.bytes().substr(0, end), separator_of(separator));
    parts.push(self.as_text().part(at == kNowhere ? 0 : at + separator.bytes().size(), end));
  }
  return parts.slice(parts.size() - 1, -1, parts.size());
}

Value split_lines(Self self, Given given) {
  List lines;
  for (size_t start = 0; start < self.bytes().size();) {
    const auto [end, next] = next_line_break(self.bytes(), start);
    lines.push(self.as_text().part(start, given.get(0, "keepends").is_true() ? next : end));
    start = next;
  }
  return lines;
}

Value partition(Self self, Given given) {
  const Value separator = given.get(0);
  const size_t at = std::min(find(self.bytes(), separator_of(separator)), self.bytes().size());
  const size_t end = at + separator.bytes().size();
  List parts;
  for (const auto& [from, to] : {std::pair<size_t, size_t>(0, at), {at, end}, {end, kNowhere}}) {
    parts.push(self.as_text().part(from, to));
  }
  return {parts, Kind::kTuple};
}

// What the optional `start` and `end` after the first argument leave of the subject.
Value window(Self self, Given given) {
  const Value none = Value::none();
  return given.positional.size() < 2 ? self : slice_of(self, given.get(1), given.get(2, {}, none), none);
}

template <bool Start>
bool has_affix(std::string_view text, std::string_view affix) {
  spend_on_bytes(affix.size());
  return Start ? text.starts_with(affix) : text.ends_with(affix);
}

template <bool Start>
Value is_affixed(Self self, Given given) {
  const Value text = window(self, given), wanted = given.get(0);
  if (!wanted.is(Kind::kTuple)) return Value::boolean(has_affix<Start>(text.bytes(), wanted.bytes()));
  for (const Value& affix : wanted.items()) {
    if (has_affix<Start>(text.bytes(), affix.bytes())) return Value::boolean(true);
  }
  return Value::boolean(false);
}

template <bool Start>
Value remove_affix(Self self, Given given) {
  const size_t size = has_affix<Start>(self.bytes(), given.get(0).bytes()) ? given.get(0).bytes().size() : 0;
  return Start ? self.as_text().part(size) : self.as_text().part(0, self.bytes().size() - size);
}

template <bool First>
Value position(Self self, Given given) {
  const Value text = window(self, given), wanted = given.get(0), none = Value::none();
  const size_t at = First ? find(text.bytes(), wanted.bytes()) : find_last(text.bytes(), wanted.bytes());
  if (at == kNowhere) return Value::integer(-1);
  const int64_t skipped = given.get(1).is_absent() ? 0 : length_of(slice_of(self, none, given.get(1), none));
  return Value::integer(skipped + static_cast<int64_t>(count_characters(text.bytes().substr(0, at))));
}

Value index(Self self, Given given) {
  if (self.is(Kind::kString)) {
    if (Value at = position<true>(self, given); at.as_integer() >= 0) return at;
  } else {
    const List items = self.items();
    for (int64_t i = 0; i < items.size(); ++i) {
      if (items[i] == given.get(0)) return Value::integer(i);
    }
  }
  fail("index() finds nothing");
}

Value count(Self self, Given given) {
  if (self.is(Kind::kString)) return Value::integer(length_of(split(window(self, given), {{given.get(0)}})) - 1);
  int64_t matches = 0;
  for (const Value& item : self.items()) matches += item == given.get(0) ? 1 : 0;
  return Value::integer(matches);
}

// Whether some character is wanted, and all others are too, or with `is_barred`, none is barred.
Value consists_of(Self self, bool (*is_wanted)(char32_t), bool (*is_barred)(char32_t) = nullptr) {
  bool has_one = false;
  for (size_t at = 0; at < self.bytes().size();) {
    spend(1);
    const auto [code, length] = character_at(self.bytes(), at);
    if (is_barred != nullptr ? is_barred(code) : !is_wanted(code)) return Value::boolean(false);
    has_one = has_one || is_wanted(code);
    at += length;
  }
  return Value::boolean(has_one);
}

bool is_cased(char32_t code) { return is_upper(code) || is_lower(code); }
bool is_alphanumeric(char32_t code) { return is_letter(code) || is_digit(code); }

Value replace(Self self, Given given) {
  const int64_t most = given.get(2, "count", Value::integer(-1)).as_integer();
  return replaced(self.as_text(), given.get(0).bytes(), given.get(1).as_text(), most);
}

constexpr Entry kStringMethods[] = {
    {"capitalize", [](Self self, Given) -> Value { return capitalized(self.as_text()); }},
    {"count", count},
    {"endswith", is_affixed<false>},
    {"find", position<true>},
    {"format", [](Self self, Given given) -> Value { return brace_formatted(self.as_text(), given); }},
    {"index", index},
    {"isalnum", [](Self self, Given) { return consists_of(self, is_alphanumeric); }},
    {"isalpha", [](Self self, Given) { return consists_of(self, is_letter); }},
    {"isdigit", [](Self self, Given) { return consists_of(self, is_digit); }},
    {"islower", [](Self self, Given) { return consists_of(self, is_lower, is_upper); }},
    {"isspace", [](Self self, Given) { return consists_of(self, is_space); }},
    {"isupper", [](Self self, Given) { return consists_of(self, is_upper, is_lower); }},
    {"join", [](Self self, Given given) -> Value { return joined(given.get(0).items(), self.as_text()); }},
    {"lower", [](Self self, Given) -> Value { return lower(self.as_text()); }},
    {"lstrip", strip<true, false>},
    {"partition", partition},
    {"removeprefix", remove_affix<true>},
    {"removesuffix", remove_affix<false>},
    {"replace", replace},
    {"rfind", position<false>},
    {"rsplit", rsplit},
    {"rstrip", strip<false, true>},
    {"split", split},
    {"splitlines", split_lines},
    {"startswith", is_affixed<true>},
    {"strip", strip<true, true>},
    {"title", [](Self self, Given) -> Value { return titled(self.as_text(), is_cased); }},
    {"upper", [](Self self, Given) -> Value { return upper(self.as_text()); }},
};

constexpr Entry kListMethods[] = {{"count", count}, {"index", index}};

Value get(Self self, Given given) {
  const Value* found = self.as_mapping().find(given.get(0));
  return found != nullptr ? *found : given.get(1, {}, Value::none());
}

Value values(Self self, Given /*given*/) {
  List all;
  for (const Mapping::Entry& entry : self.as_mapping().entries()) all.push(entry.value);
  return all;
}

constexpr Entry kMappingMethods[] = {
    {"copy", [](Self self, Given) { return self; }},
    {"get", get},
    {"items", [](Self self, Given) -> Value { return self.as_mapping().pairs(); }},
    {"keys", [](Self self, Given) -> Value { return self.as_mapping().keys(); }},
    {"values", values},
};

Value raise_exception(Given given) { fail("{:.1000}", to_text(given.get(0, "message")).bytes()); }

Value strftime_now(Given given) {
  const Value pattern = given.get(0, "format");
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 256> text{};
  spend(text.size() + pattern.bytes().size());
  const size_t size = std::strftime(text.data(), text.size(), std::string(pattern.bytes()).c_str(), &local);
  Origin origin = Origin::kTemplate;
  for (const Origin of_byte : pattern.as_text().origins()) origin = std::max(origin, of_byte);
  return Text({text.data(), size}, origin);
}

}  // namespace

Value find_method(const Value& subject, std::string_view name) {
  const Builtin method = subject.is(Kind::kString)    ? look_up(kStringMethods, name)
                         : subject.is(Kind::kMapping) ? look_up(kMappingMethods, name)
                         : subject.is_array()         ? look_up(kListMethods, name)
                                                      : nullptr;
  if (method == nullptr) return {};
  return Value::function([subject, method](Given given) { return method(subject, given); }, subject);
}

Value find_global(std::string_view name) {
  static constexpr std::pair<std::string_view, Value (*)(Given)> kGlobals[] = {
      {"dict", [](Given given) -> Value { return mapping_of(given); }},
      {"raise_exception", raise_exception},
      {"range", range_of},
      {"strftime_now", strftime_now},
  };
  const auto function = look_up(kGlobals, name);
  return function != nullptr ? Value::function(function) : Value();
}

Mapping mapping_of(const Arguments& arguments) {
  Mapping mapping;
  const Value first = arguments.get(0);
  for (const Value& pair : first.is(Kind::kMapping) ? first.as_mapping().pairs() : first.items()) {
    if (length_of(pair) != 2) pair.fail_as_not("a pair");
    mapping.set(pair.items()[0], pair.items()[1]);
  }
  for (const auto& [name, value] : arguments.named) mapping.set(name, value);
  return mapping;
}

}  // namespace quern::jinja
