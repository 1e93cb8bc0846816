#pragma once

#include <cstdint>
#include <mutex>

#include "backends/cpu/thread_pool.h"
#include "quern/device.h"

namespace quern::cpu {

// A loan of the process's one pool to a stand-alone operation. Large operations take turns, so one must not start
// another while it holds a loan. Small ones get a pool of the calling thread alone, and wait for nothing.
class SharedPool {
 public:
  // `work` is the bytes that the operation reads and writes, or that one core could copy in the time it takes.
  SharedPool(Stream stream, int64_t work);

  ThreadPool& operator*() const { return *pool_; }
  ThreadPool* operator->() const { return pool_; }

 private:
  std::unique_lock<std::mutex> lock_;
  ThreadPool* pool_;
};

}  // namespace quern::cpu
