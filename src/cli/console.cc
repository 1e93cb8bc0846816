#include "cli/console.h"

#include <cerrno>
#include <cstdio>
#include <iostream>
#include <string>
#include <system_error>

#include "quern/error.h"

namespace quern::cli {

void print(std::string_view text) {
  if (text.empty()) return;
  if (std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0) return;
  if (errno == EPIPE) throw OutputClosed();
  throw Error("can't write to standard output: " + std::generic_category().message(errno));
}

void tell(std::string_view message) { std::cerr << "quern: " << message << '\n'; }

void tell_passed_over(std::string_view reason) {
  if (!reason.empty()) tell("using the CPU: " + std::string(reason));
}

}  // namespace quern::cli
