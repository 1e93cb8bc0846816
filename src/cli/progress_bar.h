#pragma once

#include <string>

#include "quern/progress.h"

namespace quern::cli {

// A bar on standard error. It moves by the percent on a terminal, and by the tenth elsewhere.
class ProgressBar {
 public:
  // Ends the line of an unfinished bar, so that an error starts on its own.
  ~ProgressBar();

  // A new label starts a new bar.
  void show(const std::string& label, uint64_t done, uint64_t total);

 private:
  std::string label_;
  uint64_t percent_ = 0;
};

DownloadProgress download_bar();

}  // namespace quern::cli
