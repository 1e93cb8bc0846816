#pragma once

#include <unordered_map>

#include "quern/tokenizer.h"
#include "text/literal_tokens.h"
#include "text/subword_model.h"

namespace quern {

// What a token does in a reply.
enum class Marker { kOpensReasoning, kClosesReasoning, kOpensHeader, kClosesHeader, kOpensHeaderLine };

struct Tokenizer::Tables {
  explicit Tables(const Metadata& metadata);

  // Reads the literal tokens that `allows` accepts, and the rest as plain text.
  [[nodiscard]] std::vector<Token> encode(std::string_view text, const LiteralTokens::Filter& allows,
                                          bool add_bos) const;

  std::unique_ptr<SubwordModel> subwords;
  LiteralTokens literals;
  std::vector<TokenType> types;
  std::vector<bool> eats_spaces;  // those after it
  std::optional<Token> bos;
  bool adds_bos = false;
  bool wants_nfc = false;
  std::vector<Token> end_tokens;
  std::unordered_map<Token, Marker> markers;

  std::vector<std::pair<std::string, std::string>> named_spellings;  // by a template's name for them, such as bos_token
  std::string chat_template, tool_template;
};

}  // namespace quern
