#include "backends/cpu/thread_count.h"

#include <fmt/core.h>
#include <sched.h>

#include <algorithm>
#include <climits>
#include <fstream>
#include <set>
#include <string>
#include <thread>

#include "backends/cpu/control_groups.h"

namespace quern::cpu {
namespace {

namespace fs = std::filesystem;

// Two threads of one core share its vector units, so the second adds waiting and no speed.
int allowed_cores([[maybe_unused]] const fs::path& root) {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
    std::set<std::string> cores;
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
      if (!CPU_ISSET(cpu, &allowed)) continue;
      std::string siblings = std::to_string(cpu);
      std::ifstream(root / fmt::format("sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu)) >> siblings;
      cores.insert(siblings);
    }
    return static_cast<int>(cores.size());
  }
#endif
  return static_cast<int>(std::thread::hardware_concurrency());
}

// No limit is spelled "max" in version 2, and -1 in version 1.
int cores_in_quota(const fs::path& group) {
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? static_cast<int>(std::min<int64_t>((quota + period - 1) / period, INT_MAX))
                                 : INT_MAX;
}

}  // namespace

int default_thread_count(const fs::path& root) {
  int count = allowed_cores(root);
  for (const fs::path& group : control_groups(root)) count = std::min(count, cores_in_quota(group));
  return std::max(count, 1);
}

}  // namespace quern::cpu
