#include "backends/cpu/thread_pool.h"

#include <fmt/core.h>
#include <hwy/cache_control.h>

#include <algorithm>
#include <chrono>
#include <system_error>
#include <utility>

#include "quern/error.h"

namespace quern::cpu {
namespace {

using Clock = std::chrono::steady_clock;

// Long enough to span the sampling between two steps.
constexpr auto kTimeBeforeSleep = std::chrono::milliseconds(2);

// Spins for some microseconds, then offers the core to any thread that waits for one.
template <class Condition>
bool spin_for(const Condition& condition) {
  constexpr int kSpins = 1024;
  for (int spin = 0; spin < kSpins; ++spin) {
    if (condition()) return true;
    hwy::Pause();
  }
  std::this_thread::yield();
  return false;
}

}  // namespace

ThreadPool::ThreadPool(int threads) : threads_(threads) {
  workers_.reserve(threads - 1);
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back(&ThreadPool::serve, this, thread);
  } catch (const std::system_error& error) {
    stop();
    throw Error(fmt::format("can't start {} threads: {}", threads, error.what()));
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(const Loop& loop) {
  if (loop.tasks <= 1 || workers_.empty()) return loop.run(loop.context, 0, loop.tasks, 0);
  loop_ = loop;
  unfinished_.store(loop.tasks, std::memory_order_relaxed);
  unclaimed_ = loop.tasks;
  if (sleepers_ > 0) {
    const std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  take_tasks(0);
  while (!spin_for([&] { return unfinished_ == 0; })) {
  }
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::take_tasks(int thread) {
  int64_t taken = 0;
  for (int64_t left = unclaimed_; left > 0;) {
    const int64_t count = std::max<int64_t>(1, left / (2 * threads_));
    if (!unclaimed_.compare_exchange_weak(left, left - count)) continue;
    try {
      loop_.run(loop_.context, loop_.tasks - left, loop_.tasks - left + count, thread);
    } catch (...) {
      const std::lock_guard lock(mutex_);
      if (!failure_) failure_ = std::current_exception();
    }
    taken += count;
    left = unclaimed_;
  }
  if (taken > 0) unfinished_ -= taken;
}

void ThreadPool::serve(int thread) {
  const auto called = [&] { return unclaimed_ > 0 || stopping_; };
  while (!stopping_) {
    take_tasks(thread);
    const auto deadline = Clock::now() + kTimeBeforeSleep;
    while (!spin_for(called)) {
      if (Clock::now() < deadline) continue;
      std::unique_lock lock(mutex_);
      ++sleepers_;
      if (!called()) wake_.wait(lock);
      --sleepers_;
      break;
    }
  }
}

}  // namespace quern::cpu
