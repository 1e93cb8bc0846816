// Strings with Python's operations, which remember where each byte came from.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/budget.h"
#include "text/origin.h"

namespace quern::jinja {

class Text {
 public:
  Text() = default;
  explicit Text(std::string_view bytes, Origin origin = Origin::kTemplate) { append(bytes, origin); }

  [[nodiscard]] std::string_view bytes() const { return bytes_; }
  [[nodiscard]] const std::vector<Origin>& origins() const { return origins_; }
  [[nodiscard]] size_t size() const { return bytes_.size(); }

  Text& append(std::string_view bytes, Origin origin = Origin::kTemplate);
  // Here and below, positions count bytes.
  Text& append(const Text& other, size_t start = 0, size_t end = std::string::npos);
  [[nodiscard]] Text part(size_t start, size_t end = std::string::npos) const;

 private:
  void make_room(size_t bytes);

  std::string bytes_;
  std::vector<Origin> origins_;
  Held held_;
};

// A byte that isn't UTF-8 is a character of its own, U+FFFD.
struct Character {
  char32_t code;
  size_t length;
};
Character character_at(std::string_view text, size_t at);
size_t count_characters(std::string_view text);
// The position after that many characters, or the end.
size_t skip_characters(std::string_view text, size_t count);
std::string utf8_of(char32_t code);

bool is_space(char32_t code);
bool is_digit(char32_t code);
bool is_letter(char32_t code);
bool is_upper(char32_t code);
bool is_lower(char32_t code);
bool is_printable(char32_t code);

// In linear time.
size_t find(std::string_view text, std::string_view wanted, size_t from = 0);
// Where the text starts and ends without `characters` around it, or without spaces if that is null.
size_t stripped_start(std::string_view text, const Text* characters = nullptr);
size_t stripped_end(std::string_view text, const Text* characters = nullptr);
Text stripped(const Text& text, const Text* characters = nullptr);
// A negative count replaces all.
Text replaced(const Text& text, std::string_view old, const Text& replacement, int64_t count = -1);
Text upper(const Text& text);
Text lower(const Text& text);
Text capitalized(const Text& text);
// Capitalizes each run of the characters that make up words.
Text titled(const Text& text, bool (*is_in_word)(char32_t));
Text html_escaped(const Text& text);
// The position of the next line break and that after it, or the end twice.
std::pair<size_t, size_t> next_line_break(std::string_view text, size_t from);

}  // namespace quern::jinja
