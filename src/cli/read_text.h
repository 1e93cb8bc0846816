#pragma once

#include <string>

namespace quern::cli {

// The bytes of a file, or of standard input for "-", less a UTF-8 byte order mark. Warns if they aren't UTF-8.
std::string read_text(const std::string& path);

}  // namespace quern::cli
