#include "models/load.h"

#include <fmt/core.h>

#include "models/huggingface/hub.h"
#include "models/huggingface/tokenizer.h"
#include "models/huggingface/weights.h"
#include "quern/error.h"

namespace quern {
namespace {

// Null if `source` can only be a GGUF file.
std::unique_ptr<Repository> open_repository(const std::string& source, const DownloadProgress& progress) {
  if (std::filesystem::is_directory(source)) return std::make_unique<FolderRepository>(source);
  if (source.ends_with(".safetensors")) {
    throw Error(fmt::format("{}: name the model's folder, which also holds its config.json and tokenizer", source));
  }
  if (std::filesystem::exists(source) || source.ends_with(".gguf")) return nullptr;
  if (is_hub_name(source)) return std::make_unique<HubRepository>(source, progress);
  throw Error(fmt::format("{}: no such file or folder, and not a hub name of the form owner/model", source));
}

ModelFile open_source(const std::string& source, const DownloadProgress& progress, bool with_weights) try {
  const auto repository = open_repository(source, progress);
  if (!repository) return read_gguf(source);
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
