#pragma once

#include "quern/progress.h"

namespace quern::cli {

// Draws a bar on standard error for each download: by the percent on a terminal, and by the tenth elsewhere.
DownloadProgress download_bar();

}  // namespace quern::cli
