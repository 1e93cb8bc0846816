#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace quern {

// A Hugging Face model's files, in a folder or on a hub.
class Repository {
 public:
  static constexpr const char* kTokenizer = "tokenizer.json";
  static constexpr const char* kWeights = "model.safetensors";
  static constexpr const char* kWeightsIndex = "model.safetensors.index.json";

  explicit Repository(std::string name) : name_(std::move(name)) {}
  Repository(const Repository&) = delete;
  Repository& operator=(const Repository&) = delete;
  virtual ~Repository() = default;

  // The path of a file that the model may lack.
  virtual std::optional<std::filesystem::path> find(const std::string& file) = 0;
  // The path of a file that it must have.
  virtual std::filesystem::path get(const std::string& file);

  [[nodiscard]] const std::string& name() const { return name_; }

 private:
  std::string name_;
};

class FolderRepository : public Repository {
 public:
  using Repository::Repository;
  std::optional<std::filesystem::path> find(const std::string& file) override;
};

// Whether a name from a file or a server is safe as one part of a path or a URL.
bool is_plain_name(std::string_view name);

}  // namespace quern
