// SentencePiece's BPE: characters join into the token with the highest score, and what is left falls back to bytes.
// Gemma 4's differs only in that a list of merges gives the order.
#include <algorithm>
#include <array>
#include <bitset>
#include <cmath>

#include "quern/error.h"
#include "text/merger.h"
#include "text/subword_model.h"
#include "text/utf8.h"

namespace quern {
namespace {

// The vocabulary writes a space as U+2581, so that character is a space in a text too.
std::string with_plain_spaces(std::string_view text) {
  constexpr std::string_view kSpaceMark = "\u2581";
  std::string plain;
  for (size_t mark = text.find(kSpaceMark); mark != std::string_view::npos; mark = text.find(kSpaceMark)) {
    plain.append(text.substr(0, mark)).push_back(' ');
    text.remove_prefix(mark + kSpaceMark.size());
  }
  plain += text;
  return plain;
}

std::optional<std::string> unspell(std::string_view spelling) {
  if (spelling.find(' ') != std::string_view::npos) return std::nullopt;
  return with_plain_spaces(spelling);
}

size_t pair_index(char left, char right) { return static_cast<uint8_t>(left) << 8 | static_cast<uint8_t>(right); }

class SentencePiece final : public SubwordModel {
 public:
  enum class Order { kScores, kMerges };

  SentencePiece(const Metadata& metadata, const Vocabulary& vocabulary, Order order)
      : SubwordModel(vocabulary, unspell),
        order_(order),
        adds_space_(metadata.get_or("tokenizer.ggml.add_space_prefix", order == Order::kScores)) {
    order == Order::kScores ? read_scores(metadata, vocabulary) : read_merges(metadata, unspell);
    for (Token token = 0; token < vocabulary.size(); ++token) {
      const std::string& piece = pieces()[token];
      if (vocabulary.types[token] == TokenType::kByte) byte_tokens_[static_cast<uint8_t>(piece[0])] = token;
      if (vocabulary.types[token] == TokenType::kUnknown) unknown_ = token;
      for (size_t i = 1; i < piece.size(); ++i) inside_a_token_.set(pair_index(piece[i - 1], piece[i]));
    }
  }

  void encode(std::string_view text, std::vector<Token>& tokens) const override {
    std::string plain = with_plain_spaces(text);
    // Mistral's templates write this space themselves, after <s> and [INST].
    if (adds_space_ && (tokens.empty() || !plain.starts_with(' '))) plain.insert(0, 1, ' ');
    const std::string_view all = plain;
    Merger merger(*this, tokens);
    // No merge crosses two bytes that no token has side by side, so cutting there keeps words short and changes
    // nothing.
    for (size_t start = 0, end = 0; end < all.size();) {
      end += first_character(all.substr(end)).length;
      if (end == all.size() || !inside_a_token_[pair_index(all[end - 1], all[end])]) {
        merger.encode(all.substr(start, end - start));
        start = end;
      }
    }
  }

  [[nodiscard]] bool usually_adds_bos() const override { return true; }
  [[nodiscard]] bool adds_space() const override { return adds_space_; }

  [[nodiscard]] Symbol first_symbol(std::string_view rest) const {
    const std::string_view character = rest.substr(0, first_character(rest).length);
    return {character, find(character)};
  }

  [[nodiscard]] std::optional<Merge> merge(const Symbol& left, const Symbol& right) const {
    if (order_ == Order::kMerges) return listed_merge(left, right);
    const std::optional<Token> token = find({left.bytes.begin(), right.bytes.end()});
    if (!token) return std::nullopt;
    return Merge{.cost = static_cast<float>(-scores_[*token]), .token = *token};
  }

  void spell_unknown(std::string_view character, std::vector<Token>& tokens) const {
    const auto byte_token = [&](char byte) { return byte_tokens_[static_cast<uint8_t>(byte)]; };
    if (unknown_ && !byte_token(character[0])) {
      tokens.push_back(*unknown_);
      return;
    }
    for (const char byte : character) {
      const std::optional<Token> token = byte_token(byte);
      if (!token) refuse_byte(byte);
      tokens.push_back(*token);
    }
  }

 private:
  void read_scores(const Metadata& metadata, const Vocabulary& vocabulary) {
    constexpr std::string_view kScoresKey = "tokenizer.ggml.scores";
    scores_ = metadata.get<std::vector<double>>(kScoresKey);
    check_one_per_token(kScoresKey, scores_.size(), vocabulary);
    if (std::ranges::any_of(scores_, [](double score) { return std::isnan(score); })) {
      throw Error("tokenizer.ggml.scores holds a NaN");
    }
  }

  Order order_;
  std::vector<double> scores_;
  bool adds_space_;
  std::array<std::optional<Token>, 256> byte_tokens_;
  std::optional<Token> unknown_;
  std::bitset<1 << 16> inside_a_token_;  // by pair_index
};

}  // namespace

std::unique_ptr<SubwordModel> make_sentence_piece(const Metadata& metadata, const Vocabulary& vocabulary) {
  return std::make_unique<SentencePiece>(metadata, vocabulary, SentencePiece::Order::kScores);
}

std::unique_ptr<SubwordModel> make_character_pair(const Metadata& metadata, const Vocabulary& vocabulary) {
  return std::make_unique<SentencePiece>(metadata, vocabulary, SentencePiece::Order::kMerges);
}

}  // namespace quern
