#include "quern/tokenizer.h"

#include <fmt/core.h>

#include "models/load.h"
#include "quern/error.h"
#include "text/literal_tokens.h"
#include "text/normalize.h"
#include "text/subword_model.h"

namespace quern {
namespace {

auto subword_maker(const Metadata& metadata) {
  const auto* kind = metadata.find<std::string>("tokenizer.ggml.model");
  if (kind == nullptr) throw Error("the model has no tokenizer (tokenizer.ggml.model is missing)");
  if (*kind == "llama") return make_sentence_piece;
  if (*kind == "gpt2") return make_byte_pair;
  throw Error(fmt::format("the tokenizer '{}' isn't supported; llama (SentencePiece) and gpt2 (BPE) are", *kind));
}

}  // namespace

struct Tokenizer::Tables {
  std::unique_ptr<SubwordModel> subwords;
  LiteralTokens user_defined;
  LiteralTokens with_control;
  std::optional<Token> added_bos;
  std::vector<Token> end_tokens;
  bool wants_nfc;
};

Tokenizer::Tokenizer(const std::string& source, const DownloadProgress& progress)
    : Tokenizer(open_metadata(source, progress)) {}

Tokenizer::Tokenizer(const Metadata& metadata) {
  const auto make_subwords = subword_maker(metadata);
  const Vocabulary vocabulary(metadata);
  std::unique_ptr<SubwordModel> subwords = make_subwords(metadata, vocabulary);
  const bool adds_bos = metadata.get_or("tokenizer.ggml.add_bos_token", subwords->usually_adds_bos());
  tables_ = std::make_shared<Tables>(Tables{.subwords = std::move(subwords),
                                            .user_defined = LiteralTokens(vocabulary, false),
                                            .with_control = LiteralTokens(vocabulary, true),
                                            .added_bos = adds_bos ? vocabulary.bos : std::nullopt,
                                            .end_tokens = vocabulary.end_tokens,
                                            .wants_nfc = metadata.get_or("tokenizer.ggml.normalizer.nfc", false)});
}

std::vector<Token> Tokenizer::encode(std::string_view text, const EncodeOptions& options) const {
  if (text.size() > kMaxTextBytes) {
    throw Error(fmt::format("a text of {} bytes is past the limit of {}", text.size(), kMaxTextBytes));
  }
  const LiteralTokens& literals = options.parse_control ? tables_->with_control : tables_->user_defined;
  std::vector<Token> tokens;
  while (!text.empty()) {
    const LiteralTokens::Match match = literals.find(text);
    const std::string_view plain = text.substr(0, match.start);
    if (!plain.empty()) tables_->subwords->encode(tables_->wants_nfc ? to_nfc(plain) : plain, tokens);
    if (match.length > 0) tokens.push_back(match.token);
    text.remove_prefix(match.start + match.length);
  }
  const std::optional<Token> bos = tables_->added_bos;
  if (options.add_bos && bos && (tokens.empty() || tokens[0] != *bos)) tokens.insert(tokens.begin(), *bos);
  return tokens;
}

std::string_view Tokenizer::piece(Token token) const {
  const std::vector<std::string>& pieces = tables_->subwords->pieces();
  if (token < 0 || token >= std::ssize(pieces)) {
    throw Error(fmt::format("token {} is outside the tokenizer's vocabulary of {}", token, pieces.size()));
  }
  return pieces[token];
}

const std::vector<Token>& Tokenizer::end_tokens() const { return tables_->end_tokens; }

}  // namespace quern
