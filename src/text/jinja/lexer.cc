#include "text/jinja/lexer.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "text/jinja/text.h"

namespace quern::jinja {
namespace {

using Type = Lexeme::Type;
constexpr size_t kNowhere = std::string::npos;
constexpr size_t kMaxNameBytes = 255;  // so that a look-up is one step

// Jinja reads every kind of line ending as \n, and drops a final one.
std::string with_plain_line_endings(std::string_view source) {
  std::string plain;
  for (size_t i = 0; i < source.size(); ++i) {
    if (source.substr(i, 2) != "\r\n") plain += source[i] == '\r' ? '\n' : source[i];
  }
  if (plain.ends_with('\n')) plain.pop_back();
  return plain;
}

bool is_decimal(char c) { return c >= '0' && c <= '9'; }

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), rest_(source) {}

  std::vector<Lexeme> run() {
    while (!rest_.empty()) {
      size_t tag = rest_.find('{');
      while (tag != kNowhere && std::string_view("{%#").find(at(tag + 1)) == kNowhere) tag = rest_.find('{', tag + 1);
      const char kind = tag == kNowhere ? '\0' : at(tag + 1);
      take_data(tag);
      if (kind == '#') skip_comment();
      if (kind == '{' || (kind == '%' && !take_raw())) take_tag(kind);
    }
    add(Type::kEnd, "the end");
    return std::move(lexemes_);
  }

 private:
  [[nodiscard]] char at(size_t offset) const { return offset < rest_.size() ? rest_[offset] : '\0'; }
  [[noreturn]] void refuse(std::string_view what) const { fail("line {}: {}", line_, what); }
  void add(Type type, std::string_view text) { lexemes_.push_back({type, std::string(text), line_}); }

  std::string_view take(size_t bytes) {
    const std::string_view taken = rest_.substr(0, bytes);
    rest_.remove_prefix(taken.size());
    line_ += static_cast<int>(std::count(taken.begin(), taken.end(), '\n'));
    return taken;
  }

  void skip_spaces() { take(stripped_start(rest_)); }

  // Takes the text before the tag at that offset, and the tag's opening.
  void take_data(size_t tag) {
    std::string_view data = rest_.substr(0, tag);
    const char sign = tag == kNowhere ? '+' : at(tag + 2);
    if (sign == '-') {
      data = data.substr(0, stripped_end(data));
    } else if (sign != '+' && at(tag + 1) != '{') {
      const size_t line = data.rfind('\n') + 1;
      const bool starts_line = line > 0 || rest_.size() == source_.size() || *(rest_.data() - 1) == '\n';
      if (starts_line && stripped_end(data.substr(line)) == 0) data = data.substr(0, line);
    }
    if (!data.empty()) add(Type::kData, data);
    take(tag);
    take(sign == '-' || sign == '+' ? 3 : 2);
  }

  // Takes a tag's closing, if that is next, with the space that it eats.
  bool take_closing(std::string_view closing, bool eats_newline) {
    const char sign = at(0) == '-' || (at(0) == '+' && eats_newline) ? at(0) : '\0';
    if (rest_.substr(sign != 0 ? 1 : 0, 2) != closing) return false;
    take(sign != 0 ? 3 : 2);
    if (sign == '-') skip_spaces();
    if (sign == 0 && eats_newline && at(0) == '\n') take(1);
    return true;
  }

  void skip_comment() {
    const size_t end = rest_.find("#}");
    if (end == kNowhere) refuse("a comment has no end");
    take(end > 0 ? end - 1 : 0);
    while (!take_closing("#}", true)) take(1);
  }

  // The offset of the closing, if a block's tag has only this word from `start` on.
  [[nodiscard]] size_t after_lone_word(size_t start, std::string_view word) const {
    start += stripped_start(rest_.substr(start));
    if (rest_.substr(start, word.size()) != word) return kNowhere;
    start += word.size();
    start += stripped_start(rest_.substr(start));
    return rest_.substr(start + (at(start) == '-' ? 1 : 0), 2) == "%}" ? start : kNowhere;
  }

  bool take_raw() {
    const size_t closing = after_lone_word(0, "raw");
    if (closing == kNowhere) return false;
    take(closing);
    take_closing("%}", false);
    for (size_t tag = rest_.find("{%"); tag != kNowhere; tag = rest_.find("{%", tag + 1)) {
      if (after_lone_word(tag + (at(tag + 2) == '-' || at(tag + 2) == '+' ? 3 : 2), "endraw") == kNowhere) continue;
      take_data(tag);
      take(after_lone_word(0, "endraw"));
      return take_closing("%}", true);
    }
    refuse("raw has no endraw");
  }

  void take_tag(char kind) {
    const std::string_view closing = kind == '{' ? "}}" : "%}";
    add(Type::kSymbol, kind == '{' ? "{{" : "{%");
    open_braces_ = 0;
    for (skip_spaces(); open_braces_ > 0 || !take_closing(closing, kind == '%'); skip_spaces()) {
      if (rest_.empty()) refuse("a tag has no end");
      if (at(0) == '"' || at(0) == '\'') {
        take_string();
      } else if (is_decimal(at(0))) {
        take_number();
      } else if (const size_t length = name_length(); length > 0) {
        add(Type::kName, take(length));
      } else {
        take_symbol();
      }
    }
    add(Type::kSymbol, closing);
  }

  [[nodiscard]] size_t name_length() const {
    size_t length = 0;
    while (length < rest_.size()) {
      const Character next = character_at(rest_, length);
      if (next.code != '_' && !is_letter(next.code) && !is_digit(next.code)) break;
      length += next.length;
    }
    if (length > kMaxNameBytes) refuse("a name is too long");
    return length;
  }

  void take_symbol() {
    constexpr std::array<std::string_view, 6> kPairs = {"==", "!=", "<=", ">=", "//", "**"};
    open_braces_ += at(0) == '{' ? 1 : at(0) == '}' ? -1 : 0;
    const bool is_pair = std::find(kPairs.begin(), kPairs.end(), rest_.substr(0, 2)) != kPairs.end();
    add(Type::kSymbol, take(is_pair ? 2 : character_at(rest_, 0).length));
  }

  void take_number() {
    const auto after_digits = [&](size_t start) {
      while (is_decimal(at(start)) || (at(start) == '_' && is_decimal(at(start + 1)))) ++start;
      return start;
    };
    const size_t whole = after_digits(0);
    size_t end = whole;
    if (*(rest_.data() - 1) != '.') {  // a.0.1 is two lookups
      if (at(end) == '.' && is_decimal(at(end + 1))) end = after_digits(end + 1);
      const size_t exponent = end + (at(end + 1) == '+' || at(end + 1) == '-' ? 2 : 1);
      if ((at(end) == 'e' || at(end) == 'E') && is_decimal(at(exponent))) end = after_digits(exponent);
    }
    std::string digits(take(end));
    std::erase(digits, '_');
    add(end == whole ? Type::kInteger : Type::kFloat, digits);
  }

  void take_string() {
    const char quote = take(1)[0];
    std::string text;
    while (at(0) != quote) {
      if (rest_.empty()) refuse("a string has no end");
      text += at(0) == '\\' ? take_escape() : std::string(take(1));
    }
    take(1);
    add(Type::kString, text);
  }

  std::string take_escape() {
    constexpr std::string_view kLetters = "abfnrtv\\'\"", kMeanings = "\a\b\f\n\r\t\v\\'\"";
    const char letter = at(1);
    if (const size_t which = kLetters.find(letter); which != kNowhere || letter == '\n') {
      take(2);
      return std::string(letter == '\n' ? "" : kMeanings.substr(which, 1));
    }
    const size_t hex_digits = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    if (hex_digits == 0 && (letter < '0' || letter > '7')) return std::string(take(1));
    take(hex_digits > 0 ? 2 : 1);
    const std::string_view digits = rest_.substr(0, hex_digits > 0 ? hex_digits : 3);
    uint32_t code = 0;
    const size_t length =
        std::from_chars(digits.begin(), digits.end(), code, hex_digits > 0 ? 16 : 8).ptr - digits.begin();
    if (length < hex_digits) refuse("an escape lacks digits");
    take(length);
    return utf8_of(code);
  }

  std::string_view source_, rest_;
  int line_ = 1;
  int open_braces_ = 0;
  std::vector<Lexeme> lexemes_;
};

}  // namespace

std::vector<Lexeme> lex(std::string_view source) {
  if (source.size() > kMaxSourceBytes) fail("its {} bytes are past the limit of {}", source.size(), kMaxSourceBytes);
  return Lexer(with_plain_line_endings(source)).run();
}

}  // namespace quern::jinja
