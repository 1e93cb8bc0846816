#include "backends/cpu/free_memory.h"

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <limits>
#include <optional>
#include <string>

#include "backends/cpu/control_groups.h"
#include "quern/error.h"

namespace quern::cpu {
namespace {

namespace fs = std::filesystem;

// From a file whose lines start with a name and a number.
std::optional<size_t> number_named(std::string_view wanted, const fs::path& path) {
  std::ifstream file(path);
  std::string name;
  for (size_t number = 0; file >> name >> number; file.ignore(std::numeric_limits<std::streamsize>::max(), '\n')) {
    if (name == wanted) return number;
  }
  return std::nullopt;
}

// No limit is spelled "max" in version 2, and as a huge number in version 1.
size_t free_in_group(const fs::path& group, const char* limit_file, std::string_view use_name) {
  size_t limit = 0;
  if (!(std::ifstream(group / limit_file) >> limit)) return SIZE_MAX;
  return limit - std::min(limit, number_named(use_name, group / "memory.stat").value_or(0));
}

}  // namespace

size_t free_memory(const fs::path& root) {
  const std::optional kibibytes = number_named("MemAvailable:", root / "proc/meminfo");
  if (!kibibytes) throw Error("can't read the free memory from /proc/meminfo");
  size_t bytes = *kibibytes << 10;
  for (const fs::path& group : control_groups(root)) {
    bytes = std::min({bytes, free_in_group(group, "memory.max", "anon"),
                      free_in_group(group, "memory.limit_in_bytes", "total_rss")});
  }
  return bytes;
}

}  // namespace quern::cpu
