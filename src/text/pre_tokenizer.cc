#include "text/pre_tokenizer.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <limits>

#include "quern/error.h"
#include "text/utf8.h"

namespace quern {
namespace {

template <auto Free>
struct Deleter {
  void operator()(auto* object) const { Free(object); }
};

Error pattern_error(int code) {
  std::array<char, 256> message{};
  pcre2_get_error_message(code, reinterpret_cast<PCRE2_UCHAR*>(message.data()), message.size());
  return Error{std::string("the pre-tokenizer's pattern failed: ") + message.data()};
}

// PCRE2 counts U+180E as a space. Unicode doesn't, nor did the tokenizers that the models were trained with.
std::string with_unicode_spaces(std::string pattern) {
  for (const auto& [shorthand, property] :
       {std::pair(R"(\s)", R"(\p{White_Space})"), {R"(\S)", R"(\P{White_Space})"}}) {
    for (size_t at = pattern.find(shorthand); at != std::string::npos; at = pattern.find(shorthand, at)) {
      pattern.replace(at, 2, property);
    }
  }
  return pattern;
}

}  // namespace

struct PreTokenizer::Pattern {
  explicit Pattern(const std::string& source) {
    int error = 0;
    PCRE2_SIZE offset = 0;
    code.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(), PCRE2_UTF | PCRE2_UCP, &error,
                             &offset, nullptr));
    if (!code) throw pattern_error(error);
    pcre2_jit_compile(code.get(), PCRE2_JIT_COMPLETE);  // where there is no JIT, PCRE2 interprets
  }

  std::unique_ptr<pcre2_code, Deleter<pcre2_code_free>> code;
};

// The state of one split.
class PreTokenizer::Splitter {
 public:
  Splitter(const std::vector<Pattern>& patterns, const WordReceiver& receive) : patterns_(patterns), receive_(receive) {
    if (!match_ || !context_) throw std::bad_alloc();
    // The patterns backtrack over a run once at most, but the default limit would refuse a long one.
    pcre2_set_match_limit(context_.get(), std::numeric_limits<uint32_t>::max());
  }

  // `text` is valid UTF-8.
  void split(std::string_view text, size_t stage = 0) {
    if (text.empty()) return;
    if (stage == patterns_.size()) return receive_(text);
    for (size_t done = 0; done < text.size();) {
      const auto [start, end] = next_match(patterns_[stage], text, done);
      split(text.substr(done, start - done), stage + 1);
      split(text.substr(start, end - start), stage + 1);
      done = end;
    }
  }

 private:
  // Empty, at the text's end, if there is none.
  std::pair<size_t, size_t> next_match(const Pattern& pattern, std::string_view text, size_t from) {
    const int result = pcre2_match(pattern.code.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                                   PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, match_.get(), context_.get());
    if (result == PCRE2_ERROR_NOMATCH) return {text.size(), text.size()};
    if (result < 0) throw pattern_error(result);
    const PCRE2_SIZE* offsets = pcre2_get_ovector_pointer(match_.get());
    return {offsets[0], offsets[1]};
  }

  const std::vector<Pattern>& patterns_;
  const WordReceiver& receive_;
  std::unique_ptr<pcre2_match_data, Deleter<pcre2_match_data_free>> match_{pcre2_match_data_create(1, nullptr)};
  std::unique_ptr<pcre2_match_context, Deleter<pcre2_match_context_free>> context_{pcre2_match_context_create(nullptr)};
};

PreTokenizer::PreTokenizer(const PreTokenizerRules& rules) {
  for (const std::string& pattern : rules.patterns) patterns_.emplace_back(with_unicode_spaces(pattern));
}

PreTokenizer::~PreTokenizer() = default;

void PreTokenizer::split(std::string_view text, const WordReceiver& receive) const {
  Splitter splitter(patterns_, receive);
  while (true) {
    const size_t valid = valid_utf8_length(text);
    splitter.split(text.substr(0, valid));
    if (valid == text.size()) return;
    receive(text.substr(valid, 1));
    text.remove_prefix(valid + 1);
  }
}

}  // namespace quern
