// The merging that SentencePiece and byte-level BPE share. They differ in what a word starts as and what a join costs.
#pragma once

#include <algorithm>
#include <optional>
#include <string_view>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "quern/sampling.h"

namespace quern {

// A run of a word's bytes.
struct Symbol {
  std::string_view bytes;
  std::optional<Token> token;
};

struct Merge {
  float cost = 0;
  Token token = 0;
};

// Encodes the words of one text, in n log n time for a word of n bytes. `Rules` has:
//   Symbol first_symbol(string_view rest)             what the rest of a word starts with, before any merge
//   optional<Merge> merge(Symbol left, Symbol right)  what two neighbours can become
//   void spell_unknown(string_view, vector<Token>&)   what to do with a symbol that is no token
template <class Rules>
class Merger {
 public:
  Merger(const Rules& rules, std::vector<Token>& output) : rules_(rules), output_(output) {}

  // The word isn't empty, and its bytes outlive the merger.
  void encode(std::string_view word) {
    if (const auto known = known_words_.find(word); known != known_words_.end()) {
      for (size_t i = known->second.first; i < known->second.second; ++i) output_.push_back(output_[i]);
      return;
    }
    const size_t first = output_.size();
    split(word);
    join_cheapest_first();
    for (int start = 0; start < end(); start = nodes_[start].next) {
      if (const std::optional<Token> token = nodes_[start].token) {
        output_.push_back(*token);
      } else {
        rules_.spell_unknown(symbol(start).bytes, output_);
      }
    }
    if (known_words_.size() < kMaxKnownWords) known_words_.try_emplace(word, first, output_.size());
  }

 private:
  static constexpr size_t kMaxKnownWords = 1 << 17;
  static constexpr int kNone = -1;

  // The symbol that starts at a byte, linked to its neighbours by their offsets.
  struct Node {
    int previous = kNone;
    int next = kNone;  // kNone once it is joined to its left neighbour
    std::optional<Token> token;
  };

  struct Candidate {
    Merge merge;
    int start = 0;
    int end = 0;

    // Puts the cheapest on top of a heap, and the leftmost among equals.
    bool operator<(const Candidate& other) const {
      return std::tie(merge.cost, start) > std::tie(other.merge.cost, other.start);
    }
  };

  [[nodiscard]] int end() const { return static_cast<int>(word_.size()); }
  [[nodiscard]] Symbol symbol(int start) const {
    return {word_.substr(start, nodes_[start].next - start), nodes_[start].token};
  }

  void split(std::string_view word) {
    word_ = word;
    nodes_.resize(word.size() + 1);
    nodes_[end()].next = kNone;
    for (int start = 0, previous = kNone; start < end(); previous = start, start = nodes_[start].next) {
      const Symbol first = rules_.first_symbol(word.substr(start));
      nodes_[start] = {previous, start + static_cast<int>(first.bytes.size()), first.token};
      consider(previous);
    }
  }

  // Offers the join of a symbol with the next one.
  void consider(int left) {
    if (left == kNone || nodes_[left].next == end()) return;
    const int right = nodes_[left].next;
    if (const std::optional<Merge> merge = rules_.merge(symbol(left), symbol(right))) {
      heap_.push_back({*merge, left, nodes_[right].next});
      std::push_heap(heap_.begin(), heap_.end());
    }
  }

  void join_cheapest_first() {
    while (!heap_.empty()) {
      std::pop_heap(heap_.begin(), heap_.end());
      const Candidate candidate = heap_.back();
      heap_.pop_back();
      Node& left = nodes_[candidate.start];
      if (left.next == kNone || nodes_[left.next].next != candidate.end) continue;  // a side was joined elsewhere
      nodes_[left.next].next = kNone;
      left.next = candidate.end;
      left.token = candidate.merge.token;
      nodes_[candidate.end].previous = candidate.start;
      consider(left.previous);
      consider(candidate.start);
    }
  }

  const Rules& rules_;
  std::vector<Token>& output_;
  std::unordered_map<std::string_view, std::pair<size_t, size_t>> known_words_;  // where their tokens are in output_
  std::string_view word_;
  std::vector<Node> nodes_;
  std::vector<Candidate> heap_;
};

}  // namespace quern
