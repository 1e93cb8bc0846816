// Which of a repository's files make up the GGUF model that a user means.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace quern {

// What hf:owner/repo means without a quantization, where the repository has it.
inline constexpr std::string_view kUsualQuantization = "Q4_K_M";

struct GgufChoice {
  std::vector<std::string> shards;  // one, unless the model is split; empty if no model or several fit
  std::vector<std::string> others;  // in that case, the names to choose from
};

// `wanted` is a quantization such as "q8_0", a file's name, or empty for the usual one or the nearest to it.
// A split model's shards are all named, even those that `files` lacks.
GgufChoice choose_gguf(const std::vector<std::string>& files, std::string_view wanted);

}  // namespace quern
