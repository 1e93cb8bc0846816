#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/merger.h"
#include "text/vocabulary.h"

namespace quern {

// A way to cut plain text, in which no literal tokens are left, into tokens.
class SubwordModel {
 public:
  SubwordModel(const SubwordModel&) = delete;
  SubwordModel& operator=(const SubwordModel&) = delete;
  virtual ~SubwordModel() = default;

  // `text` isn't empty, and `tokens` has those of what precedes it.
  virtual void encode(std::string_view text, std::vector<Token>& tokens) const = 0;
  // Whether a text starts with BOS, and whether it is normalized, when the file doesn't say.
  [[nodiscard]] virtual bool usually_adds_bos() const = 0;
  [[nodiscard]] virtual bool usually_wants_nfc() const { return false; }
  // Whether a space is put before a text.
  [[nodiscard]] virtual bool adds_space() const { return false; }

  // The bytes of each token.
  [[nodiscard]] const std::vector<std::string>& pieces() const { return pieces_; }

 protected:
  // Gives the bytes that a normal token stands for, or nothing if no text is ever spelled that way.
  using Unspell = std::optional<std::string> (*)(std::string_view spelling);
  SubwordModel(const Vocabulary& vocabulary, Unspell unspell);

  // The normal token with these bytes.
  [[nodiscard]] std::optional<Token> find(std::string_view bytes) const;
  [[noreturn]] static void refuse_byte(char byte);

  void read_merges(const Metadata& metadata, Unspell unspell);
  // The join that tokenizer.ggml.merges lists, at the cost of its place there.
  [[nodiscard]] std::optional<Merge> listed_merge(const Symbol& left, const Symbol& right) const {
    if (!left.token || !right.token) return std::nullopt;
    const auto entry = merges_.find(pair_key(*left.token, *right.token));
    return entry == merges_.end() ? std::nullopt : std::optional(entry->second);
  }

 private:
  static uint64_t pair_key(Token left, Token right) {
    return static_cast<uint64_t>(left) << 32 | static_cast<uint32_t>(right);
  }

  std::vector<std::string> pieces_;
  std::unordered_map<std::string_view, Token> normal_tokens_;  // its keys point into pieces_
  std::unordered_map<uint64_t, Merge> merges_;                 // by pair_key
};

std::unique_ptr<SubwordModel> make_sentence_piece(const Metadata& metadata, const Vocabulary& vocabulary);
std::unique_ptr<SubwordModel> make_character_pair(const Metadata& metadata, const Vocabulary& vocabulary);
std::unique_ptr<SubwordModel> make_byte_pair(const Metadata& metadata, const Vocabulary& vocabulary);

}  // namespace quern
