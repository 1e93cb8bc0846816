#include "backends/cpu/control_groups.h"

#include <fstream>
#include <string>

namespace quern::cpu {

std::vector<std::filesystem::path> control_groups(const std::filesystem::path& root) {
  std::vector<std::filesystem::path> folders;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, path;
       std::getline(groups, id, ':') && std::getline(groups, controllers, ':') && std::getline(groups, path);) {
    folders.push_back(root / "sys/fs/cgroup" / controllers);
    for (const auto& part : std::filesystem::path(path).relative_path()) folders.push_back(folders.back() / part);
  }
  return folders;
}

}  // namespace quern::cpu
