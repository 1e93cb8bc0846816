#pragma once

#include <vector>

#include "models/huggingface/repository.h"
#include "models/load.h"

namespace quern {

// Whether `source` has the form owner/model.
bool is_hub_name(std::string_view source);

// A model's main branch, downloaded file by file into the cache that Hugging Face's own tools use. A model that is
// in the cache stays at the commit it has there.
class HubRepository : public Repository {
 public:
  HubRepository(const std::string& name, DownloadProgress progress);

  std::optional<std::filesystem::path> find(const std::string& file) override;
  std::filesystem::path get(const std::string& file) override;
  // The path of the GGUF model that choose_gguf picks, with all its shards beside it. Nothing if `wanted` is empty and
  // the repository has no GGUF model.
  std::optional<std::filesystem::path> get_gguf(std::string_view wanted);

 private:
  [[nodiscard]] std::string url_of(const std::string& file) const;
  [[nodiscard]] std::filesystem::path snapshot_path(const std::string& file) const;
  [[nodiscard]] std::filesystem::path absence_path(const std::string& file) const;
  [[nodiscard]] bool is_cached(const std::string& file) const;
  void read_commit();
  [[nodiscard]] std::optional<std::filesystem::path> cached_gguf(std::string_view wanted) const;
  // Asks the hub for the files of the main branch, and moves to its commit.
  std::vector<std::string> list_files();
  // False if the hub has no such file.
  bool download(const std::string& file);

  DownloadProgress progress_;
  std::filesystem::path folder_;
  std::string commit_;  // empty until known
};

}  // namespace quern
