#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "quern/progress.h"
#include "quern/sampling.h"

namespace quern {

class Metadata;

struct EncodeOptions {
  bool add_bos = true;         // starts with exactly one BOS token, if the model expects one
  bool parse_control = false;  // reads "<|im_end|>" and the like as control tokens; never set it for users' text
};

// Turns text into tokens and back. Copies share their tables, and any number of threads may use one.
class Tokenizer {
 public:
  static constexpr size_t kMaxTextBytes = size_t{1} << 30;

  // Reads only the vocabulary of a source that Model takes, or of a GGUF file with no weights.
  explicit Tokenizer(const std::string& source, const DownloadProgress& progress = {});
  explicit Tokenizer(const Metadata& metadata);

  // Takes any bytes. Throws if the vocabulary has no way to spell one of them.
  [[nodiscard]] std::vector<Token> encode(std::string_view text, const EncodeOptions& options = {}) const;
  // A token's bytes, which may be part of a character. Control tokens have none.
  [[nodiscard]] std::string_view piece(Token token) const;
  // The tokens with which a model ends its text or its turn.
  [[nodiscard]] const std::vector<Token>& end_tokens() const;
  // The source of the model's Jinja template, for ChatTemplate. Empty if it has none.
  [[nodiscard]] const std::string& chat_template() const;

 private:
  friend class ChatTemplate;
  friend class ReplyStream;
  struct Tables;
  std::shared_ptr<const Tables> tables_;
};

// Joins pieces into valid UTF-8. Bytes that can't be part of a character become U+FFFD.
class TextStream {
 public:
  // Returns the characters that are now whole, and holds back the start of an unfinished one.
  std::string push(std::string_view piece);
  // Returns U+FFFD if a character is unfinished.
  std::string finish();

 private:
  std::string held_;
};

}  // namespace quern
