#include "cli/read_text.h"

#include <fmt/core.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <fstream>
#include <iostream>
#include <system_error>

#include "cli/console.h"
#include "quern/error.h"
#include "quern/tokenizer.h"
#include "text/utf8.h"

namespace quern::cli {

std::string read_text(const std::string& path) {
  const bool is_input = path == "-";
  const std::string name = is_input ? "standard input" : path;
  if (is_input && isatty(STDIN_FILENO) != 0) tell("type the text, then Ctrl-D on an empty line");
  std::ifstream file;
  if (!is_input) file.open(path, std::ios::binary);
  std::istream& stream = is_input ? std::cin : file;

  std::string text;
  for (std::array<char, 1 << 16> buffer{}; stream;) {
    stream.read(buffer.data(), buffer.size());
    if (text.size() + stream.gcount() > Tokenizer::kMaxTextBytes) {
      throw Error(fmt::format("{} is past the limit of {} bytes for a text", name, Tokenizer::kMaxTextBytes));
    }
    text.append(buffer.data(), stream.gcount());
  }
  if (!stream.eof()) throw Error(fmt::format("can't read {}: {}", name, std::generic_category().message(errno)));

  if (const size_t valid = valid_utf8_length(text); valid < text.size()) {
    tell(fmt::format("warning: {} isn't UTF-8 at offset {}; its bytes are taken as they are", name, valid));
  }
  constexpr std::string_view kByteOrderMark = "\uFEFF";
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  return text;
}

}  // namespace quern::cli
