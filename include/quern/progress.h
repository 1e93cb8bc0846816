#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace quern {

// Called as a file downloads. `total` is 0 while unknown, and a file's last call has done == total.
using DownloadProgress = std::function<void(std::string_view file, uint64_t done, uint64_t total)>;

}  // namespace quern
