#include "text/literal_tokens.h"

namespace quern {

LiteralTokens::LiteralTokens(const Vocabulary& vocabulary) {
  for (Token token = 0; token < vocabulary.size(); ++token) {
    const TokenType type = vocabulary.types[token];
    const std::string& spelling = vocabulary.spellings[token];
    const bool is_control = type == TokenType::kControl || type == TokenType::kUnknown;
    if (spelling.empty() || !(type == TokenType::kUserDefined || is_control)) continue;
    size_t node = 0;
    for (const char byte : spelling) {
      node = children_.try_emplace(edge(node, byte), endings_.size()).first->second;
      if (node == endings_.size()) endings_.emplace_back();
    }
    endings_[node] = token;
    starts_a_token_[static_cast<uint8_t>(spelling[0])] = true;
  }
}

LiteralTokens::Match LiteralTokens::find(std::string_view text, const Filter& allows, size_t from) const {
  for (size_t start = from; start < text.size(); ++start) {
    if (!starts_a_token_[static_cast<uint8_t>(text[start])]) continue;
    Match match;
    size_t node = 0;
    for (size_t end = start; end < text.size(); ++end) {
      const auto child = children_.find(edge(node, text[end]));
      if (child == children_.end()) break;
      node = child->second;
      const std::optional<Token> token = endings_[node];
      if (const Match longer{start, end + 1 - start, token.value_or(0)}; token && allows(longer)) match = longer;
    }
    if (match.length > 0) return match;
  }
  return {.start = text.size()};
}

}  // namespace quern
