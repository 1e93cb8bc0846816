#include "backends/cpu/free_memory.h"

#ifdef __APPLE__
#include <mach/mach.h>
#endif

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

size_t available_memory([[maybe_unused]] const fs::path& root) {
#ifdef __APPLE__
  static const host_t host = mach_host_self();
  vm_statistics64_data_t pages{};
  mach_msg_type_number_t words = HOST_VM_INFO64_COUNT;
  if (host_statistics64(host, HOST_VM_INFO64, reinterpret_cast<host_info64_t>(&pages), &words) != KERN_SUCCESS) {
    throw Error("can't read the free memory from the kernel");
  }
  // Pages of files can be dropped. Those that were read ahead are counted both there and as free.
  const size_t unused = size_t{pages.free_count} + pages.purgeable_count + pages.external_page_count;
  return (unused - pages.speculative_count) * vm_kernel_page_size;
#else
  const std::optional kibibytes = number_named("MemAvailable:", root / "proc/meminfo");
  if (!kibibytes) throw Error("can't read the free memory from /proc/meminfo");
  return *kibibytes << 10;
#endif
}

}  // namespace

size_t free_memory(const fs::path& root) {
  size_t bytes = available_memory(root);
  for (const fs::path& group : control_groups(root)) {
    bytes = std::min({bytes, free_in_group(group, "memory.max", "anon"),
                      free_in_group(group, "memory.limit_in_bytes", "total_rss")});
  }
  return bytes;
}

}  // namespace quern::cpu
