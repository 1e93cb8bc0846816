#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "gguf/metadata.h"
#include "quern/sampling.h"

namespace quern {

// The values of tokenizer.ggml.token_type.
enum class TokenType { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

// What every kind of tokenizer reads from a model's metadata, checked. It lasts as long as that metadata.
struct Vocabulary {
  explicit Vocabulary(const Metadata& metadata);

  [[nodiscard]] Token size() const { return static_cast<Token>(spellings.size()); }
  // The control or user-defined token with this spelling.
  [[nodiscard]] std::optional<Token> literal(std::string_view spelling) const;

  std::span<const std::string> spellings;  // as the file writes them
  std::vector<TokenType> types;
  std::optional<Token> bos;
  std::vector<Token> end_tokens;
  std::vector<std::pair<std::string_view, Token>> named_tokens;  // by transformers' names, such as bos_token
  std::vector<bool> eats_spaces;                                 // for each token, whether it takes in those after it
};

// Throws unless the array under this key has an entry for each token.
void check_one_per_token(std::string_view key, size_t entries, const Vocabulary& vocabulary);

}  // namespace quern
