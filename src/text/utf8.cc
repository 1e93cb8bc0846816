#include "text/utf8.h"

#include <cstdint>

namespace quern {

// The ranges are those of table 3-7 of the Unicode Standard.
Utf8Character first_character(std::string_view text) {
  using enum Utf8Character::Status;
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return {kValid, 1};
  if (lead < 0xC2 || lead > 0xF4) return {kInvalid, 1};
  const size_t length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  int lowest = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  int highest = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  for (size_t i = 1; i < length; ++i) {
    if (i == text.size()) return {kUnfinished, i};
    const auto byte = static_cast<uint8_t>(text[i]);
    if (byte < lowest || byte > highest) return {kInvalid, i};
    lowest = 0x80;
    highest = 0xBF;
  }
  return {kValid, length};
}

size_t valid_utf8_length(std::string_view text) {
  size_t length = 0;
  while (length < text.size()) {
    const Utf8Character character = first_character(text.substr(length));
    if (character.status != Utf8Character::Status::kValid) break;
    length += character.length;
  }
  return length;
}

}  // namespace quern
