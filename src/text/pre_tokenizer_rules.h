#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace quern {

// What a value of tokenizer.ggml.pre stands for.
struct PreTokenizerRules {
  std::vector<std::string_view> names;
  std::vector<std::string> patterns;  // each cuts the words of the one before; what it doesn't match is a word too
  bool ignore_merges = false;         // a word that is a token is that token, whatever the merges would make of it
  bool adds_bos = false;              // unless the file says
  bool wants_nfc = false;             // likewise: older converters don't record it
};

// Throws if the name is unknown.
const PreTokenizerRules& pre_tokenizer_rules(std::string_view name);

}  // namespace quern
