// The patterns are those that each family's tokenizer.json holds.
#include "text/pre_tokenizer_rules.h"

#include <fmt/format.h>

#include <algorithm>

#include "quern/error.h"

namespace quern {
namespace {

std::vector<PreTokenizerRules> all_rules() {
  const std::string gpt2 = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

  const std::string digit = R"(\p{N})";
  const std::string three_digits = R"(\p{N}{1,3})";
  const std::string contraction = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
  const std::string lead = R"([^\r\n\p{L}\p{N}]?)";
  const std::string spaces = R"(\s*[\r\n]+|\s+(?!\S)|\s+)";
  const auto plain_words = [&](const std::string& number, std::string_view letter = R"(\p{L})") {
    return fmt::format(R"({0}|{1}[{2}]+|{3}| ?[^\s{2}\p{{N}}]+[\r\n]*|{4})", contraction, lead, letter, number, spaces);
  };
  // These also cut where lower case turns to upper.
  const auto cased_words = [&](const std::string& suffix, const std::string& number) {
    return fmt::format(R"({0}{1}*{2}+{3}|{0}{1}+{2}*{3}|{4}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{5})", lead,
                       R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])", R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])", suffix, number, spaces);
  };

  return {
      {.names = {"gpt-2", "phi-2"}, .patterns = {gpt2}},
      {.names = {"mpt", "olmo"}, .patterns = {gpt2}, .wants_nfc = true},
      {.names = {"smollm", "starcoder", "refact", "command-r"}, .patterns = {digit, gpt2}},
      {.names = {"llama-bpe", "llama3", "llama-v3"},
       .patterns = {plain_words(three_digits)},
       .ignore_merges = true,
       .adds_bos = true},
      {.names = {"dbrx", "smaug-bpe"}, .patterns = {plain_words(three_digits)}},
      {.names = {"qwen2", "deepseek-r1-qwen"}, .patterns = {plain_words(digit)}, .wants_nfc = true},
      {.names = {"qwen35"}, .patterns = {plain_words(digit, R"(\p{L}\p{M})")}, .wants_nfc = true},
      {.names = {"megrez", "stablelm2"}, .patterns = {plain_words(digit)}},
      {.names = {"tekken", "pixtral"}, .patterns = {cased_words("", digit)}, .ignore_merges = true, .adds_bos = true},
      {.names = {"gpt-4o"}, .patterns = {cased_words(contraction + "?", three_digits)}, .ignore_merges = true},
      {.names = {"deepseek-coder"},
       .patterns = {R"([\r\n])", R"(\s?\p{L}+)", R"(\s?\p{P}+)", R"([\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+)", digit}},
  };
}

}  // namespace

const PreTokenizerRules& pre_tokenizer_rules(std::string_view name) {
  static const std::vector<PreTokenizerRules> table = all_rules();
  std::vector<std::string_view> known;
  for (const PreTokenizerRules& rules : table) {
    if (std::ranges::find(rules.names, name) != rules.names.end()) return rules;
    known.insert(known.end(), rules.names.begin(), rules.names.end());
  }
  throw Error(fmt::format("the pre-tokenizer '{}' isn't supported; these are: {}", name, fmt::join(known, ", ")));
}

}  // namespace quern
