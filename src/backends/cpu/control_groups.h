#pragma once

#include <filesystem>
#include <vector>

namespace quern::cpu {

// The folders of the cgroups whose limits hold for this process, in either version: its own and all above them.
// `root` is where /proc and /sys are.
std::vector<std::filesystem::path> control_groups(const std::filesystem::path& root);

}  // namespace quern::cpu
