#include "cli/interrupt.h"

#include <atomic>

namespace quern::cli {
namespace {

std::atomic<int> count = 0;

}  // namespace

Interrupt::Interrupt(Calls calls) : count_at_start_(count) {
  struct sigaction action {};
  action.sa_handler = [](int /*signal*/) { ++count; };
  action.sa_flags = calls == Calls::kGoOn ? SA_RESTART : 0;
  sigaction(SIGINT, &action, &previous_);
}

Interrupt::~Interrupt() { sigaction(SIGINT, &previous_, nullptr); }

bool Interrupt::happened() const { return count != count_at_start_; }

}  // namespace quern::cli
