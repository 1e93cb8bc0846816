#include "text/jinja/budget.h"

#include <algorithm>

#include "quern/error.h"

namespace quern::jinja {
namespace {

constexpr size_t kMaxInputBytes = size_t{64} << 20, kMaxHeldBytes = size_t{512} << 20;

struct Allowance {
  uint64_t base, per_input_byte, most;

  [[nodiscard]] uint64_t for_input(size_t bytes) const { return std::min(base + per_input_byte * bytes, most); }
};
constexpr Allowance kSteps{10'000'000, 100, 200'000'000};
constexpr Allowance kTextBytes{2 << 20, 16, kMaxInputBytes};

struct Budget {
  uint64_t max_steps = kSteps.base;
  uint64_t max_text_bytes = kTextBytes.base;
  uint64_t steps = 0;
  int64_t held_bytes = 0;
};

thread_local Budget budget;

}  // namespace

void fail_with(fmt::string_view message, fmt::format_args arguments) { throw Error(fmt::vformat(message, arguments)); }

void start_budget(size_t input_bytes) {
  if (input_bytes > kMaxInputBytes) fail("a chat of {} bytes is past the limit of {}", input_bytes, kMaxInputBytes);
  budget = {.max_steps = kSteps.for_input(input_bytes), .max_text_bytes = kTextBytes.for_input(input_bytes)};
}

void check_text_size(size_t bytes) {
  if (bytes > budget.max_text_bytes) fail("a text grows past the limit of {} bytes", budget.max_text_bytes);
}

void spend(uint64_t steps) {
  Budget& own = budget;
  if (steps > own.max_steps - own.steps) fail("it takes more than the limit of {} steps", own.max_steps);
  own.steps += steps;
}

Held::~Held() { budget.held_bytes -= static_cast<int64_t>(bytes_); }

void Held::grow(size_t bytes) {
  Budget& own = budget;
  if (bytes > kMaxHeldBytes - own.held_bytes) fail("it needs more than the limit of {} MiB", kMaxHeldBytes >> 20);
  own.held_bytes += static_cast<int64_t>(bytes);
  bytes_ += bytes;
}

}  // namespace quern::jinja
