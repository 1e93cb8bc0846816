// A reply's reasoning stands between two markers, as in <think>...</think>, or after a header that names it, as in
// gpt-oss's <|channel|>analysis<|message|>.
#include <algorithm>
#include <utility>

#include "quern/chat.h"
#include "text/tokenizer_tables.h"

namespace quern {

ReplyStream::ReplyStream(Tokenizer tokenizer, const ChatPrompt& prompt) : tokenizer_(std::move(tokenizer)) {
  // The start of the assistant's turn may leave reasoning or a header open.
  constexpr size_t kMostOpeningTokens = 16;
  const Tokenizer::Tables& tables = *tokenizer_.tables_;
  const auto tail = std::span(prompt.tokens).last(std::min(kMostOpeningTokens, prompt.tokens.size()));
  const auto last_mark = std::find_if(tail.rbegin(), tail.rend(), [&](Token token) {
    return tables.markers.contains(token) || tokenizer_.piece(token).empty();
  });
  if (last_mark != tail.rend()) std::for_each(last_mark.base() - 1, tail.end(), [&](Token token) { follow(token); });
}

bool ReplyStream::follow(Token token) {
  const std::string_view piece = tokenizer_.piece(token);
  const auto& markers = tokenizer_.tables_->markers;
  const auto is = [&, found = markers.find(token)](Marker marker) {
    return found != markers.end() && found->second == marker;
  };
  const bool has_no_answer = part_ == Part::kContent && message_.content.empty();  // later, <think> is only mentioned
  if (is(Marker::kOpensHeader)) {
    part_ = Part::kHeader;
    header_.clear();
  } else if (part_ == Part::kHeader) {
    header_ += piece;
    if (is(Marker::kClosesHeader)) part_ = header_.starts_with("analysis") ? Part::kReasoning : Part::kContent;
  } else if (part_ != Part::kContent && is(Marker::kClosesReasoning)) {
    part_ = Part::kContent;
  } else if (part_ == Part::kHeaderLine) {
    if (piece.ends_with('\n')) part_ = Part::kReasoning;
  } else if (has_no_answer && is(Marker::kOpensReasoning)) {
    part_ = Part::kReasoning;
  } else if (is(Marker::kOpensHeaderLine)) {
    part_ = Part::kHeaderLine;
  } else {
    return true;
  }
  follows_marker_ = true;
  held_newlines_ = 0;
  return false;
}

ReplyStream::Delta ReplyStream::push(Token token) {
  if (!follow(token)) return {};
  std::string_view piece = tokenizer_.piece(token);
  // SentencePiece starts every text with a space.
  if (std::exchange(is_first_, false) && tokenizer_.tables_->subwords->adds_space() && piece.starts_with(' ')) {
    piece.remove_prefix(1);
  }
  return add(characters_.push(piece));
}

ReplyStream::Delta ReplyStream::finish() { return add(characters_.finish()); }

// The newlines around the reasoning belong to the markers.
ReplyStream::Delta ReplyStream::add(std::string text) {
  if (follows_marker_) text.erase(0, text.find_first_not_of('\n'));
  follows_marker_ = follows_marker_ && text.empty();
  if (part_ != Part::kReasoning) {
    message_.content += text;
    return {.content = text};
  }
  const size_t end = text.find_last_not_of('\n') + 1, newlines = text.size() - end;
  text.resize(end);
  if (!text.empty()) text.insert(0, std::exchange(held_newlines_, 0), '\n');
  held_newlines_ += newlines;
  message_.reasoning += text;
  return {.reasoning = text};
}

}  // namespace quern
