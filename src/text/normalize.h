#pragma once

#include <string>
#include <string_view>

namespace quern {

// Unicode's normalization form C. Bytes that aren't UTF-8 stay as they are.
std::string to_nfc(std::string_view text);

// How many bytes of Unicode's white space the text starts with.
size_t leading_spaces(std::string_view text);

}  // namespace quern
