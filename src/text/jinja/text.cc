#include "text/jinja/text.h"

#include <unicase.h>
#include <unictype.h>
#include <unistr.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "text/utf8.h"

namespace quern::jinja {
namespace {

const uint8_t* units_of(std::string_view text) { return reinterpret_cast<const uint8_t*>(text.data()); }

bool is_stripped(std::string_view text, size_t at, const Text* characters) {
  spend(1);
  const auto [code, length] = character_at(text, at);
  if (characters == nullptr) return is_space(code);
  return find(characters->bytes(), text.substr(at, length)) != std::string::npos;
}

// A mapping may change a character's length, so it takes each valid run of one origin at a time.
Text with_case(const Text& text, decltype(&u8_toupper) map) {
  spend(text.size());
  Text result;
  for (size_t start = 0, end = 0; start < text.size(); start = end) {
    const Origin origin = text.origins()[start];
    while (end < text.size() && text.origins()[end] == origin) {
      const auto [status, length] = first_character(text.bytes().substr(end));
      if (status != Utf8Character::Status::kValid) break;
      end += length;
    }
    if (end == start) {
      result.append(text, start, ++end);
      continue;
    }
    size_t length = 0;
    const std::unique_ptr<uint8_t, decltype(&std::free)> mapped(
        map(units_of(text.bytes()) + start, end - start, nullptr, nullptr, nullptr, &length), std::free);
    if (mapped == nullptr) throw std::bad_alloc();
    result.append({reinterpret_cast<const char*>(mapped.get()), length}, origin);
  }
  return result;
}

}  // namespace

void Text::make_room(size_t bytes) {
  check_text_size(size() + bytes);
  spend_on_bytes(bytes);
  held_.grow(2 * bytes);
}

Text& Text::append(std::string_view bytes, Origin origin) {
  make_room(bytes.size());
  bytes_ += bytes;
  origins_.resize(size(), origin);
  return *this;
}

Text& Text::append(const Text& other, size_t start, size_t end) {
  end = std::min(end, other.size());
  if (start >= end) return *this;
  make_room(end - start);
  bytes_.append(other.bytes_, start, end - start);
  origins_.insert(origins_.end(), &other.origins_[start], &other.origins_[start] + (end - start));
  return *this;
}

Text Text::part(size_t start, size_t end) const {
  Text result;
  result.append(*this, start, end);
  return result;
}

Character character_at(std::string_view text, size_t at) {
  ucs4_t code = static_cast<uint8_t>(text[at]);
  if (code < 0x80) return {code, 1};
  const int length = u8_mbtoucr(&code, units_of(text) + at, text.size() - at);
  return length > 0 ? Character{code, static_cast<size_t>(length)} : Character{U'\uFFFD', 1};
}

size_t count_characters(std::string_view text) {
  spend(text.size() / 8);
  size_t count = 0;
  for (size_t at = 0; at < text.size(); at += character_at(text, at).length) ++count;
  return count;
}

size_t skip_characters(std::string_view text, size_t count) {
  size_t at = 0;
  for (; count > 0 && at < text.size(); --count) at += character_at(text, at).length;
  spend(at / 8);
  return at;
}

std::string utf8_of(char32_t code) {
  std::array<uint8_t, 4> units{};
  const int length = u8_uctomb(units.data(), code, units.size());
  if (length < 0) fail("U+{:X} is no character", static_cast<uint32_t>(code));
  return {units.begin(), units.begin() + length};
}

bool is_space(char32_t code) { return (code >= 0x1C && code <= 0x1F) || uc_is_property_white_space(code); }
bool is_digit(char32_t code) { return uc_digit_value(code) >= 0; }
bool is_letter(char32_t code) { return uc_is_general_category_withtable(code, UC_CATEGORY_MASK_L); }
bool is_upper(char32_t code) { return uc_is_property_uppercase(code); }
bool is_lower(char32_t code) { return uc_is_property_lowercase(code); }
bool is_printable(char32_t code) {
  return code == ' ' || !uc_is_general_category_withtable(code, UC_CATEGORY_MASK_C | UC_CATEGORY_MASK_Z);
}

size_t find(std::string_view text, std::string_view wanted, size_t from) {
  if (from > text.size() || wanted.size() > text.size() - from) return std::string::npos;
  if (wanted.empty()) return from;
  const auto* found = static_cast<const char*>(memmem(&text[from], text.size() - from, wanted.data(), wanted.size()));
  const size_t at = found != nullptr ? found - text.data() : std::string::npos;
  spend(1 + (std::min(at, text.size()) - from + wanted.size()) / 16);
  return at;
}

size_t stripped_start(std::string_view text, const Text* characters) {
  size_t start = 0;
  while (start < text.size() && is_stripped(text, start, characters)) start += character_at(text, start).length;
  return start;
}

size_t stripped_end(std::string_view text, const Text* characters) {
  while (!text.empty()) {
    ucs4_t code = 0;
    const uint8_t* previous = u8_prev(&code, units_of(text) + text.size(), units_of(text));
    const size_t last = previous != nullptr ? previous - units_of(text) : text.size() - 1;
    if (!is_stripped(text, last, characters)) break;
    text = text.substr(0, last);
  }
  return text.size();
}

Text stripped(const Text& text, const Text* characters) {
  return text.part(stripped_start(text.bytes(), characters), stripped_end(text.bytes(), characters));
}

Text replaced(const Text& text, std::string_view old, const Text& replacement, int64_t count) {
  Text result;
  size_t done = 0;
  for (size_t at = find(text.bytes(), old); at != std::string::npos && count != 0; count -= count > 0 ? 1 : 0) {
    spend(1);
    result.append(text, done, at).append(replacement);
    done = at + old.size();
    if (done == text.size()) break;
    at = old.empty() ? done + character_at(text.bytes(), done).length : find(text.bytes(), old, done);
  }
  result.append(text, done);
  return result;
}

Text upper(const Text& text) { return with_case(text, u8_toupper); }
Text lower(const Text& text) { return with_case(text, u8_tolower); }

Text capitalized(const Text& text) {
  const size_t second = skip_characters(text.bytes(), 1);
  Text result = with_case(text.part(0, second), u8_totitle);
  result.append(lower(text.part(second)));
  return result;
}

Text titled(const Text& text, bool (*is_in_word)(char32_t)) {
  Text result;
  size_t word = 0;
  for (size_t at = 0; at < text.size();) {
    const auto [code, length] = character_at(text.bytes(), at);
    if (!is_in_word(code)) {
      result.append(capitalized(text.part(word, at))).append(text, at, at + length);
      word = at + length;
    }
    at += length;
  }
  result.append(capitalized(text.part(word)));
  return result;
}

Text html_escaped(const Text& text) {
  constexpr std::string_view kSpecial = "&<>'\"";
  constexpr std::array kEntities = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
  Text result;
  for (size_t at = 0; at < text.size(); ++at) {
    const size_t which = kSpecial.find(text.bytes()[at]);
    result.append(which < kSpecial.size() ? kEntities[which] : text.bytes().substr(at, 1), text.origins()[at]);
  }
  return result;
}

std::pair<size_t, size_t> next_line_break(std::string_view text, size_t from) {
  constexpr std::u32string_view kBreaks = U"\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029";
  for (size_t at = from; at < text.size();) {
    spend(1);
    const auto [code, length] = character_at(text, at);
    if (kBreaks.find(code) != std::string::npos) return {at, at + (text.substr(at, 2) == "\r\n" ? 2 : length)};
    at += length;
  }
  return {text.size(), text.size()};
}

}  // namespace quern::jinja
