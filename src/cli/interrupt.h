#pragma once

#include <csignal>

namespace quern::cli {

// While one lives, Ctrl-C is noted instead of ending the program.
class Interrupt {
 public:
  // A call that waits, such as a read, then fails with EINTR or else goes on.
  enum class Calls { kFail, kGoOn };

  explicit Interrupt(Calls calls);
  Interrupt(const Interrupt&) = delete;
  Interrupt& operator=(const Interrupt&) = delete;
  ~Interrupt();

  [[nodiscard]] bool happened() const;

 private:
  struct sigaction previous_ {};
  int count_at_start_;
};

}  // namespace quern::cli
