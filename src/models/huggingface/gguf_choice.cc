#include "models/huggingface/gguf_choice.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <map>

#include "gguf/shards.h"

namespace quern {
namespace {

constexpr std::string_view kExtension = ".gguf";
// About four bits, then more, then fewer.
constexpr auto kPreferred = std::to_array<std::string_view>(
    {kUsualQuantization, "Q4_K",   "Q4_K_S", "Q4_K_XL", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_1", "MXFP4", "MXFP4_MOE",
     "Q5_K_M",           "Q5_K",   "Q5_K_S", "Q5_0",    "Q6_K",   "Q8_0",   "BF16", "F16",  "FP16",  "F32",
     "Q3_K_L",           "Q3_K_M", "Q3_K_S", "Q2_K"});

// The shards of each model, by its path less the extension and a shard's number.
using Models = std::map<std::string, std::vector<std::string>>;

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return lower;
}

// Q4_0 is no word of "IQ4_0" or "Q4_0_4_8", nor F16 of "BF16".
bool has_word(std::string_view stem, std::string_view word) {
  const std::string name = '/' + lower_case(stem) + '.', wanted = lower_case(word);
  for (size_t at = name.find(wanted, 1); at != std::string::npos; at = name.find(wanted, at + 1)) {
    const char after = name[at + wanted.size()];
    if (std::isalnum(static_cast<unsigned char>(name[at - 1])) == 0 && (after == '-' || after == '.')) return true;
  }
  return false;
}

// Image encoders, drafting heads and importance matrices are GGUF files too.
bool is_companion(const std::string& stem) {
  const std::string name = lower_case(stem.substr(stem.rfind('/') + 1));
  return name.find("mmproj") != std::string::npos || name.starts_with("mtp-") || name.starts_with("eagle3-") ||
         name.starts_with("imatrix") || name.ends_with(".imatrix");
}

Models models_among(const std::vector<std::string>& files) {
  Models models;
  for (const std::string& file : files) {
    if (!lower_case(file).ends_with(kExtension)) continue;
    if (const std::optional<ShardName> shard = ShardName::parse(file)) {
      if (!models.contains(shard->stem)) models[shard->stem] = shard->siblings();
    } else {
      models[file.substr(0, file.size() - kExtension.size())] = {file};
    }
  }
  std::erase_if(models, [](const auto& model) { return is_companion(model.first); });
  return models;
}

bool is_within(std::string_view letters, std::string_view text) {
  for (const char letter : text) {
    if (letters.starts_with(letter)) letters.remove_prefix(1);
  }
  return letters.empty();
}

// "model-Q4_K_M" wins over its variant "model-UD-Q4_K_M", but "7B-Q4_K_M" doesn't over "1.7B-Q4_K_M" or "13B-Q4_K_M".
bool is_variant(const std::string& stem, const std::string& plain) {
  const auto digits = [](std::string name) {
    name.erase(0, name.rfind('/') + 1);
    std::erase_if(name, [](unsigned char c) { return std::isdigit(c) == 0; });
    return name;
  };
  return is_within(plain, stem) && digits(stem) == digits(plain);
}

GgufChoice undecided(const Models& models) {
  GgufChoice choice;
  for (const auto& [stem, shards] : models) choice.others.push_back(shards.front());
  return choice;
}

GgufChoice plainest(const Models& models) {
  const auto& [plain, shards] =
      *std::ranges::min_element(models, {}, [](const auto& model) { return model.first.size(); });
  for (const auto& [stem, unused] : models) {
    if (!is_variant(stem, plain)) return undecided(models);
  }
  return {.shards = shards};
}

Models matching(Models models, std::string_view wanted) {
  std::erase_if(models, [&](const auto& model) {
    return !has_word(model.first, wanted) && !has_word(model.second.front(), wanted);
  });
  return models;
}

}  // namespace

GgufChoice choose_gguf(const std::vector<std::string>& files, std::string_view wanted) {
  const Models models = models_among(files);
  for (const auto& [stem, shards] : models) {
    if (shards.front() == wanted) return {.shards = shards};
  }
  if (wanted.empty() && models.size() == 1) return plainest(models);
  for (const std::string_view word :
       wanted.empty() ? std::span(kPreferred) : std::span<const std::string_view>(&wanted, 1)) {
    if (const Models matches = matching(models, word); !matches.empty()) return plainest(matches);
  }
  return undecided(models);
}

}  // namespace quern
