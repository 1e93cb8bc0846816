#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/vocabulary.h"

namespace quern {

// Finds the tokens that stand in a text as they are spelled: user-defined ones and control ones.
class LiteralTokens {
 public:
  struct Match {
    size_t start = 0;
    size_t length = 0;  // 0 for no match, which then starts at the text's end
    Token token = 0;
  };
  using Filter = std::function<bool(const Match&)>;

  LiteralTokens() = default;
  explicit LiteralTokens(const Vocabulary& vocabulary);

  // The leftmost match at `from` or later that the filter allows, and the longest of those.
  [[nodiscard]] Match find(std::string_view text, const Filter& allows, size_t from = 0) const;

 private:
  static uint64_t edge(size_t node, char byte) { return uint64_t{node} << 8 | static_cast<uint8_t>(byte); }

  // A trie, whose root is node 0.
  std::unordered_map<uint64_t, size_t> children_;
  std::vector<std::optional<Token>> endings_{1};
  std::array<bool, 256> starts_a_token_{};
};

}  // namespace quern
