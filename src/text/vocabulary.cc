#include "text/vocabulary.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "quern/error.h"

namespace quern {
namespace {

// A file names one EOS token, but a chat model also ends its turn with these, which some files don't mark as control.
constexpr auto kEndMarkers = std::to_array<std::string_view>(
    {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|return|>", "<|call|>",
     "<end_of_turn>", "<turn|>", "<|tool_response>"});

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

// GGUF doesn't record that Phi-3's markers take in the spaces after them, and calls its </s> user-defined.
void describe_phi3(Vocabulary& vocabulary) {
  if (const std::optional<Token> end = vocabulary.literal("</s>")) vocabulary.types[*end] = TokenType::kControl;
  for (Token token = 0; token < vocabulary.size(); ++token) {
    const std::string& spelling = vocabulary.spellings[token];
    vocabulary.eats_spaces[token] = spelling == "</s>" || (spelling.starts_with("<|") && spelling != "<|endoftext|>");
  }
}

}  // namespace

Vocabulary::Vocabulary(const Metadata& metadata)
    : spellings(metadata.get<std::vector<std::string>>("tokenizer.ggml.tokens")),
      types(spellings.size(), TokenType::kNormal),
      bos(find_token(metadata, "bos", size())),
      eats_spaces(spellings.size()) {
  constexpr std::string_view kTypesKey = "tokenizer.ggml.token_type";
  if (const auto* stored = metadata.find<std::vector<int64_t>>(kTypesKey)) {
    check_one_per_token(kTypesKey, stored->size(), *this);
    std::ranges::transform(*stored, types.begin(), checked_type);
  }
  const std::array named_ends = {find_token(metadata, "eos", size()), find_token(metadata, "eot", size()),
                                 find_token(metadata, "eom", size())};
  const bool has_channels = literal("<|call|>").has_value();  // then <|end|> ends only a part of the reply
  for (Token token = 0; token < size(); ++token) {
    const std::string& spelling = spellings[token];
    const bool is_marker = std::ranges::find(kEndMarkers, spelling) != kEndMarkers.end();
    const bool ends = (is_marker && !(has_channels && spelling == "<|end|>")) ||
                      (spelling == "<eos>" && types[token] == TokenType::kControl) ||
                      std::ranges::find(named_ends, std::optional(token)) != named_ends.end();
    if (ends) end_tokens.push_back(token);
    // Otherwise a user's text could spell them.
    if (is_marker || ((ends || token == bos) && types[token] == TokenType::kUserDefined)) {
      types[token] = TokenType::kControl;
    }
  }
  for (const auto& [name, role] : {std::pair("bos_token", "bos"), {"eos_token", "eos"}}) {
    if (const std::optional<Token> token = find_token(metadata, role, size())) named_tokens.emplace_back(name, *token);
  }
  if (metadata.get_or<std::string>("general.architecture", "") == "phi3" &&
      metadata.get_or<std::string>("tokenizer.ggml.model", "") == "llama") {
    describe_phi3(*this);
  }
}

std::optional<Token> Vocabulary::literal(std::string_view spelling) const {
  for (Token token = 0; token < size(); ++token) {
    const bool is_literal = types[token] == TokenType::kControl || types[token] == TokenType::kUserDefined;
    if (is_literal && spellings[token] == spelling) return token;
  }
  return std::nullopt;
}

void check_one_per_token(std::string_view key, size_t entries, const Vocabulary& vocabulary) {
  if (entries != vocabulary.spellings.size()) {
    throw Error(fmt::format("{} has {} entries for {} tokens", key, entries, vocabulary.size()));
  }
}

}  // namespace quern
