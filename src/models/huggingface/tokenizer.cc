#include "models/huggingface/tokenizer.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <unordered_map>

#include "models/huggingface/json.h"

namespace quern {
namespace {

using Strings = std::vector<std::string>;

// The values of tokenizer.ggml.token_type.
constexpr int64_t kNormal = 1, kUnknown = 2, kControl = 3, kUserDefined = 4, kUnused = 5, kByte = 6;

// GGUF's names for byte-level pre-tokenizers. One that sets ignore_merges goes by another name.
constexpr std::string_view kByteLevelTokenizers = R"json([
  {"name": "gpt-2", "steps": [{"type": "ByteLevel", "use_regex": true}]},
  {"name": "smollm", "steps": [
    {"type": "Digits", "individual_digits": true}, {"type": "ByteLevel", "use_regex": true}]},
  {"name": "smaug-bpe", "name_ignoring_merges": "llama-bpe", "steps": [
    {"type": "Split", "behavior": "Isolated", "invert": false, "pattern": {"Regex":
      "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}{1,3}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"}},
    {"type": "ByteLevel", "use_regex": false}]},
  {"name": "qwen2", "steps": [
    {"type": "Split", "behavior": "Isolated", "invert": false, "pattern": {"Regex":
      "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"}},
    {"type": "ByteLevel", "use_regex": false}]}
])json";

// A stage of the tokenizer as a list, whether it is absent, one step or a sequence of them.
Json steps_of(const Json& stage, const std::string& list_key) {
  if (stage.is_null()) return Json::array();
  return stage.at("type") == "Sequence" ? stage.at(list_key) : Json::array({stage});
}

[[noreturn]] void refuse(std::string_view what, const Json& definition) {
  throw Error(fmt::format("this {} is not one that Quern knows: {:.600}", what, definition.dump()));
}

std::string pre_tokenizer_name(const Json& tokenizer) {
  Json steps = steps_of(member(tokenizer, "pre_tokenizer"), "pretokenizers");
  for (Json& step : steps) {
    if (step.at("type") != "ByteLevel" || step.at("add_prefix_space") != false) continue;
    step = {{"type", "ByteLevel"}, {"use_regex", step.value("use_regex", true)}};
  }
  const bool ignore_merges = tokenizer.at("model").value("ignore_merges", false);
  for (const Json& known : Json::parse(kByteLevelTokenizers)) {
    const Json& name = member(known, ignore_merges ? "name_ignoring_merges" : "name");
    if (known.at("steps") == steps && !name.is_null()) return name;
  }
  refuse("pre-tokenizer", {{"steps", steps}, {"ignore_merges", ignore_merges}});
}

// Each as "left right". Newer files write a pair instead.
Strings merges_of(const Json& model) {
  Strings merges;
  for (const Json& merge : model.at("merges")) {
    merges.push_back(merge.is_string() ? merge.get<std::string>()
                                       : merge.at(0).get<std::string>() + ' ' + merge.at(1).get<std::string>());
  }
  return merges;
}

void add_byte_level(const Json& tokenizer, Metadata& metadata) {
  metadata.set("tokenizer.ggml.model", std::string("gpt2"));
  metadata.set("tokenizer.ggml.pre", pre_tokenizer_name(tokenizer));
  metadata.set("tokenizer.ggml.merges", merges_of(tokenizer.at("model")));
  const Json normalizers = steps_of(member(tokenizer, "normalizer"), "normalizers");
  for (const Json& step : normalizers) {
    if (step.at("type") != "NFC") refuse("normalizer", step);
  }
  metadata.set("tokenizer.ggml.normalizer.nfc", !normalizers.empty());
}

// SentencePiece writes spaces as U+2581. Older files do that in the normalizer, newer ones in the pre-tokenizer.
bool prepends_space(const Json& tokenizer) {
  const Json prepend = {{"type", "Prepend"}, {"prepend", "\u2581"}};
  const Json replace = {{"type", "Replace"}, {"pattern", {{"String", " "}}}, {"content", "\u2581"}};
  Json steps = steps_of(member(tokenizer, "normalizer"), "normalizers");
  for (const Json& step : steps_of(member(tokenizer, "pre_tokenizer"), "pretokenizers")) steps.push_back(step);

  if (steps == Json::array({prepend, replace})) return true;
  if (steps == Json::array({replace})) return false;
  if (steps.size() == 1 && steps[0].at("type") == "Metaspace" && steps[0].at("replacement") == "\u2581" &&
      member(steps[0], "split") == false) {
    return steps[0].at("prepend_scheme") != "never";
  }
  refuse("normalizer and pre-tokenizer", steps);
}

// SentencePiece joins the pair whose result scores highest, so the merges' order gives the scores.
void add_sentence_piece(const Json& tokenizer, Metadata& metadata) {
  metadata.set("tokenizer.ggml.model", std::string("llama"));
  metadata.set("tokenizer.ggml.add_space_prefix", prepends_space(tokenizer));
  const Strings merges = merges_of(tokenizer.at("model"));
  std::unordered_map<std::string, size_t> ranks;
  for (std::string joined : merges) {
    std::erase(joined, ' ');
    ranks.emplace(std::move(joined), ranks.size());
  }
  std::vector<double> scores;
  for (const std::string& token : metadata.get<Strings>("tokenizer.ggml.tokens")) {
    const auto found = ranks.find(token);
    scores.push_back(-static_cast<double>(found != ranks.end() ? found->second : ranks.size()));
  }
  metadata.set("tokenizer.ggml.scores", std::move(scores));
}

int64_t added_token_type(const Json& token, const std::string& text) {
  // Some models leave markers such as <|fim_prefix|> unflagged. A user's text must not turn into those either.
  if (token.value("special", false) || (text.starts_with("<|") && text.ends_with("|>"))) return kControl;
  for (const char* option : {"lstrip", "rstrip", "single_word"}) {
    if (token.value(option, false)) refuse("kind of added token", token);
  }
  return kUserDefined;
}

void add_tokens(const Json& tokenizer, int64_t vocabulary, bool byte_tokens, Metadata& metadata) {
  Strings tokens(vocabulary);
  std::vector<int64_t> types(vocabulary, kUnused);
  const auto place = [&](const Json& id, const std::string& text, int64_t type) {
    if (!id.is_number_unsigned() || id.get<uint64_t>() >= tokens.size()) {
      throw Error(fmt::format("token {:?} has id {:.40}, but vocab_size is {}", text, id.dump(), vocabulary));
    }
    tokens[id.get<size_t>()] = text;
    types[id.get<size_t>()] = type;
  };
  const Json& model = tokenizer.at("model");
  for (const auto& [text, id] : model.at("vocab").items()) {
    const bool is_byte = byte_tokens && text.size() == 6 && text.starts_with("<0x") && text.ends_with('>');
    place(id, text, is_byte ? kByte : kNormal);
  }
  for (const Json& token : member(tokenizer, "added_tokens")) {
    const auto text = token.at("content").get<std::string>();
    const bool is_unknown = byte_tokens && member(model, "unk_token") == text;
    place(token.at("id"), text, is_unknown ? kUnknown : added_token_type(token, text));
  }
  for (size_t id = 0; id < tokens.size(); ++id) {
    if (types[id] == kUnused) tokens[id] = fmt::format("[PAD{}]", id);
  }
  metadata.set("tokenizer.ggml.tokens", std::move(tokens));
  metadata.set("tokenizer.ggml.token_type", std::move(types));
}

void set_special_token(std::string_view role, const std::string& text, Metadata& metadata) {
  const auto& tokens = metadata.get<Strings>("tokenizer.ggml.tokens");
  const auto found = std::ranges::find(tokens, text);
  if (found != tokens.end())
    metadata.set(fmt::format("tokenizer.ggml.{}_token_id", role), int64_t{found - tokens.begin()});
}

// The post-processor's template for a single text says whether a token goes before it, or after.
void add_framing(const Json& tokenizer, Metadata& metadata) {
  metadata.set("tokenizer.ggml.add_bos_token", false);
  for (const Json& step : steps_of(member(tokenizer, "post_processor"), "processors")) {
    if (step.at("type") == "ByteLevel") continue;  // it only adjusts offsets
    if (step.at("type") != "TemplateProcessing") refuse("post-processor", step);
    const Json& parts = step.at("single");
    const size_t text_at = parts.at(0).contains("Sequence") ? 0 : 1;
    if (!parts.at(text_at).contains("Sequence") || parts.size() > text_at + 2) refuse("post-processor", step);
    for (size_t i = 0; i < parts.size(); ++i) {
      if (i == text_at) continue;
      const std::string_view role = i < text_at ? "bos" : "eos";
      set_special_token(role, parts[i].at("SpecialToken").at("id"), metadata);
      metadata.set(fmt::format("tokenizer.ggml.add_{}_token", role), true);
    }
  }
}

void add_definition(const Json& tokenizer, int64_t vocabulary, Metadata& metadata) {
  const Json& model = tokenizer.at("model");
  if (model.value("type", "BPE") != "BPE") refuse("kind of tokenizer", model.at("type"));
  for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!member(model, key).is_null() && !model.at(key).get<std::string>().empty()) refuse(key, model.at(key));
  }
  const bool sentence_piece = model.value("byte_fallback", false);
  add_tokens(tokenizer, vocabulary, sentence_piece, metadata);
  (sentence_piece ? add_sentence_piece : add_byte_level)(tokenizer, metadata);
  add_framing(tokenizer, metadata);
}

void add_settings(const Json& settings, Metadata& metadata) {
  constexpr auto kRoles = std::to_array<std::pair<const char*, const char*>>(
      {{"bos_token", "bos"}, {"eos_token", "eos"}, {"unk_token", "unknown"}, {"pad_token", "padding"}});
  for (const auto& [key, role] : kRoles) {
    const Json& token = member(settings, key);
    if (!token.is_null()) set_special_token(role, token.is_object() ? token.at("content") : token, metadata);
  }
  for (const char* key : {"add_bos_token", "add_eos_token"}) {
    if (member(settings, key).is_boolean())
      metadata.set(fmt::format("tokenizer.ggml.{}", key), settings.at(key).get<bool>());
  }
  const Json& templates = member(settings, "chat_template");
  if (templates.is_string()) metadata.set("tokenizer.chat_template", templates.get<std::string>());
  for (const Json& named : templates) {
    if (member(named, "name") == "default")
      metadata.set("tokenizer.chat_template", named.at("template").get<std::string>());
    if (member(named, "name") == "tool_use")
      metadata.set("tokenizer.chat_template.tool_use", named.at("template").get<std::string>());
  }
}

}  // namespace

void add_tokenizer(Repository& repository, int64_t vocabulary, Metadata& metadata) {
  read_json(repository.get(Repository::kTokenizer),
            [&](const Json& tokenizer) { add_definition(tokenizer, vocabulary, metadata); });
  if (const auto path = repository.find("tokenizer_config.json")) {
    read_json(*path, [&](const Json& settings) { add_settings(settings, metadata); });
  }
  if (const auto path = repository.find("chat_template.jinja"); path && !std::filesystem::is_empty(*path)) {
    read_mapped(*path,
                [&](const MappedFile& file) { metadata.set("tokenizer.chat_template", std::string(file.text())); });
  }
}

}  // namespace quern
