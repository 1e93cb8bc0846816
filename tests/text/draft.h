// Small vocabularies for tests.
#pragma once

#include <fmt/core.h>
#include <gmock/gmock.h>

#include "gguf/metadata.h"
#include "quern/error.h"
#include "quern/tokenizer.h"
#include "text/vocabulary.h"

namespace quern {

using Strings = std::vector<std::string>;

inline constexpr EncodeOptions kPlain{.add_bos = false};

// A small vocabulary's metadata.
class Draft {
 public:
  Draft& add(TokenType type, const Strings& spellings) {
    spellings_.insert(spellings_.end(), spellings.begin(), spellings.end());
    types_.resize(spellings_.size(), static_cast<int64_t>(type));
    return *this;
  }
  Draft& set(const std::string& key, Metadata::Value value) {
    metadata_.set("tokenizer.ggml." + key, std::move(value));
    return *this;
  }

  // Earlier tokens score higher.
  [[nodiscard]] Tokenizer build() const {
    std::vector<double> scores(spellings_.size());
    for (size_t i = 0; i < scores.size(); ++i) scores[i] = -static_cast<double>(i);
    Draft whole;
    whole.set("tokens", spellings_).set("token_type", types_).set("scores", scores);
    for (const auto& [key, value] : metadata_.entries()) whole.metadata_.set(key, value);
    return Tokenizer(whole.metadata_);
  }

  [[nodiscard]] Strings spell(const std::vector<Token>& tokens) const {
    Strings spellings;
    for (const Token token : tokens) spellings.push_back(spellings_[token]);
    return spellings;
  }

  [[nodiscard]] Strings cut(std::string_view text, EncodeOptions options = kPlain) const {
    return spell(build().encode(text, options));
  }

 private:
  Strings spellings_;
  std::vector<int64_t> types_;
  Metadata metadata_;
};

inline Draft sentence_piece(bool with_bytes = true) {
  Draft draft;
  draft.set("model", std::string("llama")).set("bos_token_id", int64_t{1}).set("eos_token_id", int64_t{2});
  draft.add(TokenType::kUnknown, {"<unk>"}).add(TokenType::kControl, {"<s>", "</s>"});
  draft.add(TokenType::kNormal, {"bc", "ab", "aa", "aaaa", "▁▁", "▁b", "<s", "a", "b", "c", "▁", "<", "s", ">"});
  for (int byte = 0; with_bytes && byte < 256; ++byte) draft.add(TokenType::kByte, {fmt::format("<0x{:02X}>", byte)});
  return draft;
}

inline Draft byte_pair(const std::string& pre_tokenizer, int bytes = 256) {
  Draft draft;
  draft.set("model", std::string("gpt2")).set("pre", pre_tokenizer);
  for (int byte = 0, stand_in = 256; byte < bytes; ++byte) {
    const int character = byte <= ' ' || (byte >= 127 && byte <= 160) || byte == 173 ? stand_in++ : byte;
    draft.add(TokenType::kNormal, {character < 128 ? fmt::format("{:c}", character)
                                                   : fmt::format("{}{}", static_cast<char>(0xC0 + character / 64),
                                                                 static_cast<char>(0x80 + character % 64))});
  }
  draft.add(TokenType::kNormal, {"ab", "bc", "abc", "aa", "aaaa", "ĠĠ"});
  return draft.set("merges", Strings{"b c", "a b", "ab c", "a a", "aa aa", "Ġ Ġ"});
}

inline auto refuses(const std::string& cause) { return testing::ThrowsMessage<Error>(testing::HasSubstr(cause)); }

}  // namespace quern
