#include "text/subword_model.h"

#include <fmt/core.h>

#include <charconv>

#include "quern/error.h"

namespace quern {
namespace {

char spelled_byte(std::string_view spelling) {
  uint8_t byte = 0;
  if (spelling.size() != 6 || !spelling.starts_with("<0x") ||
      std::from_chars(&spelling[3], &spelling[5], byte, 16).ptr != &spelling[5]) {
    throw Error(fmt::format("the byte token '{}' isn't spelled like <0x0A>", spelling));
  }
  return static_cast<char>(byte);
}

}  // namespace

SubwordModel::SubwordModel(const Vocabulary& vocabulary, Unspell unspell) : pieces_(vocabulary.size()) {
  normal_tokens_.reserve(pieces_.size());
  for (Token token = 0; token < vocabulary.size(); ++token) {
    const std::string& spelling = vocabulary.spellings[token];
    switch (vocabulary.types[token]) {
      case TokenType::kNormal: {
        const std::optional<std::string> bytes = unspell(spelling);
        pieces_[token] = bytes.value_or(spelling);
        if (bytes) normal_tokens_[pieces_[token]] = token;
        break;
      }
      case TokenType::kByte:
        pieces_[token] = spelled_byte(spelling);
        break;
      case TokenType::kUnknown:
      case TokenType::kUserDefined:
        pieces_[token] = spelling;
        break;
      case TokenType::kControl:
      case TokenType::kUnused:
        break;
    }
  }
}

std::optional<Token> SubwordModel::find(std::string_view bytes) const {
  const auto entry = normal_tokens_.find(bytes);
  return entry == normal_tokens_.end() ? std::nullopt : std::optional(entry->second);
}

void SubwordModel::read_merges(const Metadata& metadata, Unspell unspell) {
  const auto& merges = metadata.get<std::vector<std::string>>("tokenizer.ggml.merges");
  merges_.reserve(merges.size());
  for (size_t rank = 0; rank < merges.size(); ++rank) {
    const std::string_view merge = merges[rank];
    const size_t space = merge.find(' ', 1);
    if (space == std::string_view::npos) {
      throw Error(fmt::format("entry {} of tokenizer.ggml.merges isn't two tokens with a space between", rank));
    }
    const std::string left = unspell(merge.substr(0, space)).value_or("");
    const std::string right = unspell(merge.substr(space + 1)).value_or("");
    const std::optional<Token> left_token = find(left);
    const std::optional<Token> right_token = find(right);
    const std::optional<Token> joined = find(left + right);
    // A merge of or into anything but normal tokens never applies to plain text.
    if (!left_token || !right_token || !joined) continue;
    merges_.try_emplace(pair_key(*left_token, *right_token), Merge{static_cast<float>(rank), *joined});
  }
}

void SubwordModel::refuse_byte(char byte) {
  throw Error(fmt::format("the text holds the byte 0x{:02X}, for which this vocabulary has no token",
                          static_cast<uint8_t>(byte)));
}

}  // namespace quern
