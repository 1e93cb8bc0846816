#include "text/jinja/print.h"

#include <charconv>
#include <cmath>
#include <map>

namespace quern::jinja {
namespace {

std::string digits_of(double number) {
  std::string digits = fmt::format("{}", std::isnan(number) ? NAN : number);
  if (digits.find_first_not_of("-0123456789") == std::string::npos) digits += ".0";
  return digits;
}

// `escape` gives what stands for a character, or nothing to keep it.
template <class Escape>
void quote(const Text& text, std::string_view mark, Text& output, const Escape& escape) {
  spend(text.size() / 4);
  output.append(mark);
  size_t done = 0;
  for (size_t at = 0; at < text.size();) {
    const auto [code, length] = character_at(text.bytes(), at);
    constexpr std::u32string_view kControls = U"\n\r\t\\";
    std::string escaped;
    if (const size_t which = kControls.find(code); which < kControls.size()) {
      escaped = {'\\', "nrt\\"[which]};
    } else {
      escaped =
          code == static_cast<char32_t>(mark[0]) ? std::string{'\\', mark[0]} : escape(static_cast<uint32_t>(code));
    }
    if (!escaped.empty()) {
      output.append(text, done, at).append(escaped, text.origins()[at]);
      done = at + length;
    }
    at += length;
  }
  output.append(text, done).append(mark);
}

// Python's repr().
void represent(const Value& value, Text& output) {
  if (value.is(Kind::kUndefined)) output.append("Undefined");
  if (!value.is(Kind::kString)) return print(value, output);
  const auto has = [&](char mark) { return value.bytes().find(mark) != std::string::npos; };
  quote(value.as_text(), has('\'') && !has('"') ? "\"" : "'", output, [](uint32_t code) -> std::string {
    if (is_printable(code)) return "";
    if (code > 0xFFFF) return fmt::format("\\U{:08x}", code);
    return code > 0xFF ? fmt::format("\\u{:04x}", code) : fmt::format("\\x{:02x}", code);
  });
}

void print_container(const Value& value, Text& output) {
  const bool is_mapping = value.is(Kind::kMapping), is_tuple = value.is(Kind::kTuple);
  const std::string_view brackets = is_mapping ? "{}" : is_tuple ? "()" : "[]";
  const List items = value.items();
  output.append(brackets.substr(0, 1));
  for (int64_t i = 0; i < items.size(); ++i) {
    if (i > 0) output.append(", ");
    represent(items[i], output);
    if (is_mapping) represent(value.as_mapping().entries()[i].value, output.append(": "));
  }
  output.append(is_tuple && items.size() == 1 ? ",)" : brackets.substr(1));
}

class JsonWriter {
 public:
  JsonWriter(const Arguments& options, Text& output)
      : output_(output),
        only_ascii_(options.get(0, "ensure_ascii").is_true()),
        sorts_keys_(options.get(3, "sort_keys").is_true()) {
    if (const Value indent = options.get(1, "indent"); !indent.is_absent()) {
      indent_ = indent.is(Kind::kString) ? indent.as_text() : Text();
      for (int64_t i = 0; !indent.is(Kind::kString) && i < indent.as_integer(); ++i) indent_->append(" ");
      comma_ = Text(",");
    }
    if (const Value separators = options.get(2, "separators"); !separators.is_absent()) {
      if (separators.items().size() != 2) fail("tojson takes two separators");
      comma_ = separators.items()[0].as_text();
      colon_ = separators.items()[1].as_text();
    }
  }

  void write(const Value& value, int depth = 0) {
    if (value.is(Kind::kString)) return write_string(value.as_text());
    if (value.is_array() || value.is(Kind::kMapping)) return write_container(value, depth);
    output_.append(scalar(value));
  }

 private:
  static Text scalar(const Value& value) {
    if (value.is(Kind::kNone)) return Text("null");
    if (value.is(Kind::kBoolean)) return Text(value.is_true() ? "true" : "false");
    if (!value.is_number()) value.fail_as_not("what JSON can hold");
    if (std::isfinite(value.as_real())) return to_text(value);
    return Text(std::isnan(value.as_real()) ? "NaN" : value.as_real() < 0 ? "-Infinity" : "Infinity");
  }

  void write_string(const Text& text) {
    quote(text, "\"", output_, [&](uint32_t code) -> std::string {
      if (code >= ' ' && (code < 0x7F || !only_ascii_)) return "";
      if (code == '\b' || code == '\f') return code == '\b' ? "\\b" : "\\f";
      if (code <= 0xFFFF) return fmt::format("\\u{:04x}", code);
      return fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0 + (code >> 10), 0xDC00 + (code & 0x3FF));
    });
  }

  void write_container(const Value& value, int depth) {
    const bool is_mapping = value.is(Kind::kMapping);
    List items = value.items();
    if (is_mapping && sorts_keys_) items = sorted(items, [](const Value& key) { return key; });
    output_.append(is_mapping ? "{" : "[");
    for (int64_t i = 0; i < items.size(); ++i) {
      if (i > 0) output_.append(comma_);
      start_line(depth + 1);
      const Value item = items[i];
      if (is_mapping) {
        write_string(item.is(Kind::kString) ? item.as_text() : scalar(item));
        output_.append(colon_);
      }
      const Value* member = is_mapping ? value.as_mapping().find(item) : &item;
      write(member != nullptr ? *member : Value(), depth + 1);
    }
    if (items.size() > 0) start_line(depth);
    output_.append(is_mapping ? "}" : "]");
  }

  void start_line(int depth) {
    if (!indent_) return;
    output_.append("\n");
    for (int i = 0; i < depth; ++i) output_.append(*indent_);
  }

  Text& output_;
  bool only_ascii_, sorts_keys_;
  std::optional<Text> indent_;
  Text comma_{", "}, colon_{": "};
};

}  // namespace

void print(const Value& value, Text& output) {
  if (value.is_array() || value.is(Kind::kMapping)) return print_container(value, output);
  switch (value.kind()) {
    case Kind::kUndefined:
      break;
    case Kind::kString:
      output.append(value.as_text());
      break;
    case Kind::kNone:
      output.append("None");
      break;
    case Kind::kBoolean:
      output.append(value.is_true() ? "True" : "False");
      break;
    case Kind::kInteger:
      output.append(std::to_string(value.as_integer()));
      break;
    case Kind::kFloat:
      output.append(value.digits() != nullptr ? *value.digits() : Text(digits_of(value.as_real())));
      break;
    default:  // Python would print an address
      value.fail_as_not("something to print");
  }
}

Text to_text(const Value& value) {
  Text text;
  print(value, text);
  return text;
}

Text joined(const List& items, const Text& separator) {
  Text text;
  spend(items.size());
  for (int64_t i = 0; i < items.size(); ++i) print(items[i], i > 0 ? text.append(separator) : text);
  return text;
}

Text to_json(const Value& value, const Arguments& options) {
  Text text;
  JsonWriter(options, text).write(value);
  return text;
}

Text percent_formatted(const Text& pattern, const Value& values) {
  const int64_t count = values.is(Kind::kTuple) ? values.items().size() : 1;
  Text text;
  size_t done = 0;
  int64_t used = 0;
  for (size_t at = 0; (at = find(pattern.bytes(), "%", done)) != std::string::npos; done = at + 2) {
    const std::string_view field = pattern.bytes().substr(at, 2);
    text.append(pattern, done, field == "%%" ? at + 1 : at);
    if (field == "%%") continue;
    if (field != "%s" && field != "%d" && field != "%r") fail("the format '{}' isn't supported", field);
    if (used == count) fail("a format has too few values");
    const Value value = values.is(Kind::kTuple) ? values.items()[used] : values;
    ++used;
    (field == "%r" ? represent : print)(field == "%d" ? Value::integer(value.as_integer()) : value, text);
  }
  if (used < count) fail("a format has too many values");
  text.append(pattern, done);
  return text;
}

Text brace_formatted(const Text& pattern, const Arguments& arguments) {
  const std::string_view bytes = pattern.bytes();
  spend(bytes.size() / 4);
  Text text;
  size_t done = 0, used = 0;
  for (size_t at = 0, end = 0; (at = bytes.find_first_of("{}", done)) != std::string::npos; done = end + 1) {
    const bool is_doubled = at + 1 < bytes.size() && bytes[at + 1] == bytes[at];
    end = is_doubled ? at + 1 : bytes.find('}', at + 1);
    text.append(pattern, done, is_doubled ? at + 1 : at);
    if (is_doubled) continue;
    if (bytes[at] == '}' || end == std::string::npos) fail("a format has an unmatched brace");
    const std::string_view field = bytes.substr(at + 1, end - at - 1);
    size_t position = field.empty() ? used++ : std::string::npos;
    std::from_chars(field.begin(), field.end(), position);
    const Value value = arguments.get(position, field);
    if (field.find_first_of(":!.[") != std::string::npos) fail("the format '{{{}}}' isn't supported", field);
    if (value.is(Kind::kUndefined) && position >= arguments.positional.size()) fail("a format has too few values");
    print(value, text);
  }
  text.append(pattern, done);
  return text;
}

// A tree, unlike std::sort, stays within its bounds when NaN breaks the order.
List sorted(const List& items, const std::function<Value(const Value&)>& key, bool reverse) {
  const auto before = [&](const Value& left, const Value& right) { return reverse ? right < left : left < right; };
  std::multimap<Value, Value, decltype(before)> ordered(before);
  for (const Value& item : items) ordered.emplace(key(item), item);
  List result;
  for (const auto& [unused, item] : ordered) result.push(item);
  return result;
}

}  // namespace quern::jinja
