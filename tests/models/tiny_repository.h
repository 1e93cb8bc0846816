#pragma once

#include <map>
#include <string>
#include <vector>

namespace quern {

// The files of a one-layer Hugging Face llama of width 32, with heads of 4 and feed-forward rows of 6.
struct TinyRepository {
  // JSON merge patches to the usual contents.
  std::string config = "{}", tokenizer = "{}", tokenizer_config = "{}", header = "{}";
  bool sharded = false;
  std::map<std::string, std::vector<int64_t>> extra_tensors;

  // By name. Every weight in row r of a tensor is 127 (r + 1), which Q8_0 holds exactly.
  [[nodiscard]] std::map<std::string, std::string> files() const;
};

}  // namespace quern
