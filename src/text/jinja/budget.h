// A template is a stranger's program, so all its work and memory are counted against the calling thread's budget.
#pragma once

#include <fmt/core.h>

#include <cstddef>
#include <cstdint>
#include <utility>

namespace quern::jinja {

inline constexpr size_t kMaxSourceBytes = size_t{1} << 20;
inline constexpr int kMaxNesting = 100;  // of the source, and of lists and mappings
inline constexpr int kMaxDepth = 500;    // of the expressions, blocks and calls in progress

[[noreturn]] void fail_with(fmt::string_view message, fmt::format_args arguments);

// Throws Error.
template <class... Arguments>
[[noreturn]] void fail(fmt::format_string<const Arguments&...> message, const Arguments&... arguments) {
  fail_with(message, fmt::make_format_args(arguments...));
}

// Starts the count for one job on this thread. A larger input earns more steps and longer texts, up to a limit.
void start_budget(size_t input_bytes);
void check_text_size(size_t bytes);
void spend(uint64_t steps);
// The cost of copying or searching that many bytes.
inline void spend_on_bytes(uint64_t bytes) { spend(1 + bytes / 64); }

// Counts the memory of the object that it is a member of.
class Held {
 public:
  explicit Held(size_t bytes = 0) { grow(bytes); }
  Held(const Held& other) : Held(other.bytes_) {}
  Held(Held&& other) noexcept : bytes_(std::exchange(other.bytes_, 0)) {}
  Held& operator=(Held other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Held();

  void grow(size_t bytes);

 private:
  size_t bytes_ = 0;
};

// One level of a recursion.
class Level {
 public:
  Level(int& depth, int limit) : depth_(depth) {
    if (depth_ == limit) fail("it nests deeper than the limit of {} levels", limit);
    ++depth_;
  }
  Level(const Level&) = delete;
  Level& operator=(const Level&) = delete;
  ~Level() { --depth_; }

 private:
  int& depth_;
};

}  // namespace quern::jinja
