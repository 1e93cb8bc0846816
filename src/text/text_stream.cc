#include <utility>

#include "quern/tokenizer.h"
#include "text/utf8.h"

namespace quern {
namespace {

constexpr std::string_view kReplacement = "\uFFFD";

}  // namespace

std::string TextStream::push(std::string_view piece) {
  held_ += piece;
  std::string text;
  std::string_view rest = held_;
  while (!rest.empty()) {
    const auto [status, length] = first_character(rest);
    if (status == Utf8Character::Status::kUnfinished) break;
    text += status == Utf8Character::Status::kValid ? rest.substr(0, length) : kReplacement;
    rest.remove_prefix(length);
  }
  held_.erase(0, held_.size() - rest.size());
  return text;
}

std::string TextStream::finish() { return std::string(std::exchange(held_, {}).empty() ? "" : kReplacement); }

}  // namespace quern
