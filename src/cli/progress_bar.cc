#include "cli/progress_bar.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <indicators/progress_bar.hpp>
#include <iostream>

namespace quern::cli {

DownloadProgress download_bar() {
  const uint64_t stride = isatty(STDERR_FILENO) != 0 ? 1 : 10;
  return [stride, shown = std::pair<std::string, uint64_t>()](std::string_view file, uint64_t done,
                                                              uint64_t total) mutable {
    if (total == 0) return;
    const uint64_t percent = std::min(done, total) * 100 / total / stride * stride;
    if (file == shown.first && percent == shown.second) return;
    shown = {std::string(file), percent};
    namespace option = indicators::option;
    indicators::ProgressBar bar(option::BarWidth{24}, option::Stream{std::cerr}, option::ShowPercentage{true},
                                option::PostfixText{fmt::format("of {:.1f} MB  {}", total / 1e6, file)});
    bar.set_progress(percent);
  };
}

}  // namespace quern::cli
