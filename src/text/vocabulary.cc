#include "text/vocabulary.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "quern/error.h"

namespace quern {
namespace {

// A file names one EOS token, but a chat model also ends its turn with these, which some files don't mark as control.
constexpr auto kEndMarkers =
    std::to_array<std::string_view>({"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"});

std::optional<Token> find_token(const Metadata& metadata, std::string_view role, Token size) {
  const std::string key = fmt::format("tokenizer.ggml.{}_token_id", role);
  const auto* id = metadata.find<int64_t>(key);
  if (id == nullptr) return std::nullopt;
  if (*id < 0 || *id >= size) throw Error(fmt::format("{} is {}, outside the vocabulary of {}", key, *id, size));
  return static_cast<Token>(*id);
}

TokenType checked_type(int64_t type) {
  if (type < static_cast<int>(TokenType::kNormal) || type > static_cast<int>(TokenType::kByte)) {
    throw Error(fmt::format("tokenizer.ggml.token_type holds the unknown type {}", type));
  }
  return static_cast<TokenType>(type);
}

}  // namespace

Vocabulary::Vocabulary(const Metadata& metadata)
    : spellings(metadata.get<std::vector<std::string>>("tokenizer.ggml.tokens")),
      types(spellings.size(), TokenType::kNormal),
      bos(find_token(metadata, "bos", size())) {
  constexpr std::string_view kTypesKey = "tokenizer.ggml.token_type";
  if (const auto* stored = metadata.find<std::vector<int64_t>>(kTypesKey)) {
    check_one_per_token(kTypesKey, stored->size(), *this);
    std::ranges::transform(*stored, types.begin(), checked_type);
  }
  const std::array named_ends = {find_token(metadata, "eos", size()), find_token(metadata, "eot", size()),
                                 find_token(metadata, "eom", size())};
  for (Token token = 0; token < size(); ++token) {
    const bool is_marker = std::ranges::find(kEndMarkers, spellings[token]) != kEndMarkers.end();
    const bool ends = is_marker || std::ranges::find(named_ends, std::optional(token)) != named_ends.end();
    if (ends) end_tokens.push_back(token);
    // Otherwise a user's text could spell them.
    if (is_marker || ((ends || token == bos) && types[token] == TokenType::kUserDefined)) {
      types[token] = TokenType::kControl;
    }
  }
}

void check_one_per_token(std::string_view key, size_t entries, const Vocabulary& vocabulary) {
  if (entries != vocabulary.spellings.size()) {
    throw Error(fmt::format("{} has {} entries for {} tokens", key, entries, vocabulary.size()));
  }
}

}  // namespace quern
