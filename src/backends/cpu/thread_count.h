#pragma once

#include <filesystem>

namespace quern::cpu {

// One thread for each physical core that this process may run on, and no more than its cgroups give it time for.
// `root` is where /proc and /sys are.
int default_thread_count(const std::filesystem::path& root = "/");

}  // namespace quern::cpu
