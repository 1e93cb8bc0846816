#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/vocabulary.h"

namespace quern {

// A way to cut plain text, in which no literal tokens are left, into tokens.
class SubwordModel {
 public:
  SubwordModel(const SubwordModel&) = delete;
  SubwordModel& operator=(const SubwordModel&) = delete;
  virtual ~SubwordModel() = default;

  // `text` isn't empty.
  virtual void encode(std::string_view text, std::vector<Token>& tokens) const = 0;
  // Whether a text starts with BOS when the file doesn't say.
  [[nodiscard]] virtual bool usually_adds_bos() const = 0;

  // The bytes of each token.
  [[nodiscard]] const std::vector<std::string>& pieces() const { return pieces_; }

 protected:
  // Gives the bytes that a normal token stands for, or nothing if no text is ever spelled that way.
  using Unspell = std::optional<std::string> (*)(std::string_view spelling);
  SubwordModel(const Vocabulary& vocabulary, Unspell unspell);

  // The normal token with these bytes.
  [[nodiscard]] std::optional<Token> find(std::string_view bytes) const;
  [[noreturn]] static void refuse_byte(char byte);

 private:
  std::vector<std::string> pieces_;
  std::unordered_map<std::string_view, Token> normal_tokens_;  // its keys point into pieces_
};

std::unique_ptr<SubwordModel> make_sentence_piece(const Metadata& metadata, const Vocabulary& vocabulary);
std::unique_ptr<SubwordModel> make_byte_pair(const Metadata& metadata, const Vocabulary& vocabulary);

}  // namespace quern
