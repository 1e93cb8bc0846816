#include "cli/progress_bar.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <indicators/progress_bar.hpp>
#include <iostream>

namespace quern::cli {

ProgressBar::~ProgressBar() {
  if (!label_.empty() && percent_ < 100) std::cerr << '\n';
}

void ProgressBar::show(const std::string& label, uint64_t done, uint64_t total) {
  static const uint64_t stride = isatty(STDERR_FILENO) != 0 ? 1 : 10;
  if (total == 0) return;
  const uint64_t percent = std::min(done, total) * 100 / total / stride * stride;
  if (label == label_ && percent == percent_) return;
  label_ = label;
  percent_ = percent;
  namespace option = indicators::option;
  indicators::ProgressBar bar(option::BarWidth{24}, option::Stream{std::cerr}, option::ShowPercentage{true},
                              option::PostfixText{label});
  bar.set_progress(percent);
}

DownloadProgress download_bar() {
  return [bar = ProgressBar()](std::string_view file, uint64_t done, uint64_t total) mutable {
    bar.show(fmt::format("of {:.3f} MB  {}", static_cast<double>(total) / 1e6, file), done, total);
  };
}

}  // namespace quern::cli
