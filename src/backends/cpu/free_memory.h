#pragma once

#include <cstddef>
#include <filesystem>

namespace quern::cpu {

// The bytes that this process can take without swapping, within the limits of its cgroups. Cached files count as free.
// `root` is where /proc and /sys are.
size_t free_memory(const std::filesystem::path& root = "/");

}  // namespace quern::cpu
