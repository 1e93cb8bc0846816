// Byte-level BPE: a pre-tokenizer cuts out words, whose bytes join in the order of the list of merges.
#include <array>

#include "quern/error.h"
#include "text/merger.h"
#include "text/pre_tokenizer.h"
#include "text/subword_model.h"

namespace quern {
namespace {

// The vocabulary spells a visible Latin-1 byte as that character, and the 68 other bytes as U+0100 onwards.
constexpr auto kByteOfCharacter = [] {
  std::array<int, 256 + 68> bytes{};
  bytes.fill(-1);
  for (int byte = 0, stand_in = 256; byte < 256; ++byte) {
    const bool visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    bytes[visible ? byte : stand_in++] = byte;
  }
  return bytes;
}();

std::optional<std::string> unspell(std::string_view spelling) {
  std::string bytes;
  for (size_t i = 0; i < spelling.size(); ++i) {
    size_t character = static_cast<uint8_t>(spelling[i]);
    if (character >= 0x80) {  // all of them take two bytes of UTF-8
      if (character >> 5 != 0b110 || ++i == spelling.size()) return std::nullopt;
      character = (character & 0x1F) << 6 | (spelling[i] & 0x3F);
    }
    if (character >= kByteOfCharacter.size() || kByteOfCharacter[character] < 0) return std::nullopt;
    bytes += static_cast<char>(kByteOfCharacter[character]);
  }
  return bytes;
}

const PreTokenizerRules& named_rules(const Metadata& metadata) {
  const auto* name = metadata.find<std::string>("tokenizer.ggml.pre");
  if (name == nullptr) {
    throw Error("the model names no pre-tokenizer (tokenizer.ggml.pre); convert it again with a current converter");
  }
  return pre_tokenizer_rules(*name);
}

class BytePair final : public SubwordModel {
 public:
  BytePair(const Metadata& metadata, const Vocabulary& vocabulary)
      : SubwordModel(vocabulary, unspell), rules_(named_rules(metadata)), pre_tokenizer_(rules_) {
    for (size_t byte = 0; byte < byte_tokens_.size(); ++byte) {
      byte_tokens_[byte] = find(std::string(1, static_cast<char>(byte)));
    }
    read_merges(metadata, unspell);
  }

  void encode(std::string_view text, std::vector<Token>& tokens) const override {
    Merger merger(*this, tokens);
    pre_tokenizer_.split(text, [&](std::string_view word) {
      if (const std::optional<Token> whole = rules_.ignore_merges ? find(word) : std::nullopt) {
        tokens.push_back(*whole);
      } else {
        merger.encode(word);
      }
    });
  }

  [[nodiscard]] bool usually_adds_bos() const override { return rules_.adds_bos; }
  [[nodiscard]] bool usually_wants_nfc() const override { return rules_.wants_nfc; }

  [[nodiscard]] Symbol first_symbol(std::string_view rest) const {
    return {rest.substr(0, 1), byte_tokens_[static_cast<uint8_t>(rest[0])]};
  }

  [[nodiscard]] std::optional<Merge> merge(const Symbol& left, const Symbol& right) const {
    return listed_merge(left, right);
  }

  static void spell_unknown(std::string_view byte, std::vector<Token>& /*tokens*/) { refuse_byte(byte[0]); }

 private:
  const PreTokenizerRules& rules_;
  PreTokenizer pre_tokenizer_;
  std::array<std::optional<Token>, 256> byte_tokens_;
};

}  // namespace

std::unique_ptr<SubwordModel> make_byte_pair(const Metadata& metadata, const Vocabulary& vocabulary) {
  return std::make_unique<BytePair>(metadata, vocabulary);
}

}  // namespace quern
