#include "models/huggingface/repository.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>

#include "quern/error.h"

namespace quern {

std::filesystem::path Repository::get(const std::string& file) {
  if (auto path = find(file)) return *path;
  throw Error(fmt::format("{} has no {}", name_, file));
}

std::optional<std::filesystem::path> FolderRepository::find(const std::string& file) {
  const auto path = std::filesystem::path(name()) / file;
  return std::filesystem::exists(path) ? std::optional(path) : std::nullopt;
}

bool is_plain_name(std::string_view name) {
  const auto allowed = [](unsigned char c) { return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.'; };
  return !name.empty() && name.front() != '.' && std::ranges::all_of(name, allowed);
}

}  // namespace quern
