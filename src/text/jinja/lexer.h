#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace quern::jinja {

struct Lexeme {
  enum class Type { kData, kName, kString, kInteger, kFloat, kSymbol, kEnd };
  Type type;
  std::string text;  // a string's escapes are resolved; {{, }}, {% and %} are symbols
  int line;
};

// With trim_blocks and lstrip_blocks, as transformers sets them. The last lexeme is kEnd.
std::vector<Lexeme> lex(std::string_view source);

}  // namespace quern::jinja
