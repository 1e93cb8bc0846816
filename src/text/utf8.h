#pragma once

#include <cstddef>
#include <string_view>

namespace quern {

struct Utf8Character {
  enum class Status { kValid, kInvalid, kUnfinished };
  Status status;
  size_t length;  // at least 1; for a bad character, the bytes that could have begun a good one
};

// `text` isn't empty.
Utf8Character first_character(std::string_view text);
// The length of the longest prefix that is valid UTF-8.
size_t valid_utf8_length(std::string_view text);

}  // namespace quern
