#include "quern/tokenizer.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "models/load.h"
#include "quern/error.h"
#include "text/normalize.h"
#include "text/tokenizer_tables.h"

namespace quern {
namespace {

constexpr auto kMarkers = std::to_array<std::pair<std::string_view, Marker>>({
    {"<think>", Marker::kOpensReasoning},
    {"</think>", Marker::kClosesReasoning},
    {"[THINK]", Marker::kOpensReasoning},
    {"[/THINK]", Marker::kClosesReasoning},
    {"<|channel>", Marker::kOpensHeaderLine},
    {"<channel|>", Marker::kClosesReasoning},
});
// gpt-oss's, of which another vocabulary may have one for something else.
constexpr auto kHeaderMarkers =
    std::to_array<std::pair<std::string_view, Marker>>({{"<|start|>", Marker::kOpensHeader},
                                                        {"<|channel|>", Marker::kOpensHeader},
                                                        {"<|message|>", Marker::kClosesHeader}});

std::unordered_map<Token, Marker> markers_of(const Vocabulary& vocabulary) {
  std::unordered_map<Token, Marker> markers;
  for (const auto& [spelling, marker] : kHeaderMarkers) {
    if (const std::optional<Token> token = vocabulary.literal(spelling)) markers[*token] = marker;
  }
  if (markers.size() != kHeaderMarkers.size()) markers.clear();
  for (const auto& [spelling, marker] : kMarkers) {
    if (const std::optional<Token> token = vocabulary.literal(spelling)) markers[*token] = marker;
  }
  return markers;
}

auto subword_maker(const Metadata& metadata) {
  const auto* kind = metadata.find<std::string>("tokenizer.ggml.model");
  if (kind == nullptr) throw Error("the model has no tokenizer (tokenizer.ggml.model is missing)");
  if (*kind == "llama") return make_sentence_piece;
  if (*kind == "gemma4") return make_character_pair;
  if (*kind == "gpt2") return make_byte_pair;
  throw Error(
      fmt::format("the tokenizer '{}' isn't supported; llama (SentencePiece), gemma4 and gpt2 (BPE) are", *kind));
}

}  // namespace

Tokenizer::Tables::Tables(const Metadata& metadata)
    : chat_template(metadata.get_or<std::string>("tokenizer.chat_template", "")),
      tool_template(metadata.get_or<std::string>("tokenizer.chat_template.tool_use", "")) {
  const auto make_subwords = subword_maker(metadata);
  const Vocabulary vocabulary(metadata);
  subwords = make_subwords(metadata, vocabulary);
  literals = LiteralTokens(vocabulary);
  types = vocabulary.types;
  eats_spaces = vocabulary.eats_spaces;
  bos = vocabulary.bos;
  adds_bos = metadata.get_or("tokenizer.ggml.add_bos_token", subwords->usually_adds_bos());
  wants_nfc = metadata.get_or("tokenizer.ggml.normalizer.nfc", subwords->usually_wants_nfc());
  end_tokens = vocabulary.end_tokens;
  markers = markers_of(vocabulary);
  for (const auto& [name, token] : vocabulary.named_tokens)
    named_spellings.emplace_back(name, vocabulary.spellings[token]);
}

std::vector<Token> Tokenizer::Tables::encode(std::string_view text, const LiteralTokens::Filter& allows,
                                             bool add_bos) const {
  if (text.size() > kMaxTextBytes) {
    throw Error(fmt::format("a text of {} bytes is past the limit of {}", text.size(), kMaxTextBytes));
  }
  std::vector<Token> tokens;
  for (size_t done = 0; done < text.size();) {
    const LiteralTokens::Match match = literals.find(text, allows, done);
    const std::string_view plain = text.substr(done, match.start - done);
    if (!plain.empty()) subwords->encode(wants_nfc ? to_nfc(plain) : plain, tokens);
    done = match.start + match.length;
    if (match.length == 0) break;
    tokens.push_back(match.token);
    if (eats_spaces[match.token]) done += leading_spaces(text.substr(done));
  }
  if (add_bos && adds_bos && bos) {
    const auto first_other = std::ranges::find_if(tokens, [&](Token token) { return token != *bos; });
    tokens.insert(tokens.erase(tokens.begin(), first_other), *bos);
  }
  return tokens;
}

Tokenizer::Tokenizer(const std::string& source, const DownloadProgress& progress)
    : Tokenizer(open_metadata(source, progress)) {}

Tokenizer::Tokenizer(const Metadata& metadata) : tables_(std::make_shared<Tables>(metadata)) {}

std::vector<Token> Tokenizer::encode(std::string_view text, const EncodeOptions& options) const {
  const auto allows = [&](const LiteralTokens::Match& match) {
    return options.parse_control || tables_->types[match.token] == TokenType::kUserDefined;
  };
  return tables_->encode(text, allows, options.add_bos);
}

std::string_view Tokenizer::piece(Token token) const {
  const std::vector<std::string>& pieces = tables_->subwords->pieces();
  if (token < 0 || token >= std::ssize(pieces)) {
    throw Error(fmt::format("token {} is outside the tokenizer's vocabulary of {}", token, pieces.size()));
  }
  return pieces[token];
}

const std::vector<Token>& Tokenizer::end_tokens() const { return tables_->end_tokens; }

const std::string& Tokenizer::chat_template() const { return tables_->chat_template; }

}  // namespace quern
