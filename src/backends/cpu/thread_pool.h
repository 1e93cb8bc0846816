#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "backends/cpu/memory.h"

namespace quern::cpu {

// Threads that share loops with their owner. They spin between loops, and sleep when none has come for a while.
// A loop ends when its tasks are done, not when every thread has turned up, so a thread without a core delays nothing.
class ThreadPool {
 public:
  // The count includes the caller.
  explicit ThreadPool(int threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  [[nodiscard]] int threads() const { return threads_; }
  // With this many tasks, little time is lost in waiting for the last.
  [[nodiscard]] int64_t tasks_to_balance() const { return threads_ == 1 ? 1 : 16 * threads_; }

  // Calls body(task, thread) for each task below `tasks`, and rethrows the first exception once the loop has ended.
  // A thread takes runs of consecutive tasks, which shrink toward the end.
  template <class Body>
  void for_each(int64_t tasks, const Body& body) {
    run({tasks, &body, [](const void* context, int64_t begin, int64_t end, int thread) {
           for (int64_t task = begin; task < end; ++task) (*static_cast<const Body*>(context))(task, thread);
         }});
  }

 private:
  struct Loop {
    int64_t tasks;
    const void* context;
    void (*run)(const void* context, int64_t begin, int64_t end, int thread);
  };

  void run(const Loop& loop);
  void take_tasks(int thread);
  void serve(int thread);
  void stop();

  // A thread reads loop_ only while it holds unfinished tasks, so the owner is then not writing it.
  alignas(kCacheLine) std::atomic<int64_t> unclaimed_ = 0;
  Loop loop_{};
  alignas(kCacheLine) std::atomic<int64_t> unfinished_ = 0;
  alignas(kCacheLine) std::atomic<int> sleepers_ = 0;
  std::atomic<bool> stopping_ = false;
  int threads_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::exception_ptr failure_;
  std::vector<std::thread> workers_;
};

}  // namespace quern::cpu
