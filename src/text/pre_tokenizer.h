#pragma once

#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "text/pre_tokenizer_rules.h"

namespace quern {

// Cuts text into the words that merges stay inside.
class PreTokenizer {
 public:
  using WordReceiver = std::function<void(std::string_view)>;

  explicit PreTokenizer(const PreTokenizerRules& rules);
  ~PreTokenizer();

  // The words aren't empty, and add up to the text. Bytes that aren't UTF-8 are words of their own.
  void split(std::string_view text, const WordReceiver& receive) const;

 private:
  struct Pattern;
  class Splitter;
  std::vector<Pattern> patterns_;
};

}  // namespace quern
