#include "models/load.h"

#include <fmt/core.h>

#include "models/huggingface/hub.h"
#include "models/huggingface/tokenizer.h"
#include "models/huggingface/weights.h"
#include "quern/error.h"

namespace quern {
namespace {

constexpr std::string_view kHubPrefix = "hf:";

// One of the two.
struct Location {
  std::filesystem::path gguf;
  std::unique_ptr<Repository> repository;
};

Location locate_on_hub(const std::string& source, const DownloadProgress& progress) {
  const size_t colon = source.find(':', kHubPrefix.size());
  const std::string name = source.substr(0, colon).substr(kHubPrefix.size());
  if (!is_hub_name(name) || source.ends_with(':')) {
    throw Error(fmt::format("{}: write hf:owner/repo, or hf:owner/repo:QUANT with a QUANT such as Q4_K_M", source));
  }
  auto repository = std::make_unique<HubRepository>(name, progress);
  if (auto path = repository->get_gguf(colon == std::string::npos ? "" : source.substr(colon + 1))) return {*path};
  return {.repository = std::move(repository)};
}

Location locate(const std::string& source, const DownloadProgress& progress) {
  if (std::filesystem::is_directory(source)) return {.repository = std::make_unique<FolderRepository>(source)};
  if (source.ends_with(".safetensors")) {
    throw Error(fmt::format("{}: name the model's folder, which also holds its config.json and tokenizer", source));
  }
  if (std::filesystem::exists(source)) return {source};
  if (source.starts_with(kHubPrefix)) return locate_on_hub(source, progress);
  if (source.ends_with(".gguf")) return {source};
  if (is_hub_name(source)) return {.repository = std::make_unique<HubRepository>(source, progress)};
  throw Error(fmt::format("{}: no such file or folder, and not a hub name of the form owner/model", source));
}

ModelFile open_source(const std::string& source, const DownloadProgress& progress, bool with_weights) try {
  const auto [gguf, repository] = locate(source, progress);
  if (!repository) return read_gguf(gguf);
  // The small files come first, so that an unsupported model is refused before its weights are downloaded.
  SourceConfig config = read_config(repository->get("config.json"));
  config.metadata.set("general.name", source);
  add_tokenizer(*repository, config.vocabulary, config.metadata);
  if (!with_weights) return {.metadata = std::move(config.metadata)};
  return convert_weights(read_safetensors(*repository), config);
} catch (const std::filesystem::filesystem_error& error) {
  throw Error(error.what());
}

}  // namespace

ModelFile open_model(const std::string& source, const DownloadProgress& progress) {
  return open_source(source, progress, /*with_weights=*/true);
}

Metadata open_metadata(const std::string& source, const DownloadProgress& progress) {
  return open_source(source, progress, /*with_weights=*/false).metadata;
}

}  // namespace quern
