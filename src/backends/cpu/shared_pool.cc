#include "backends/cpu/shared_pool.h"

#include <pthread.h>

#include <optional>

#include "backends/cpu/thread_count.h"

namespace quern::cpu {
namespace {

// Less than this takes one core about as long as waking the others does.
constexpr int64_t kLeastSharedWork = 256 << 10;

struct State {
  // Without workers, a pool keeps nothing of a loop, so any number of threads can use it at once.
  ThreadPool alone{1};
  std::mutex mutex;
  std::optional<ThreadPool> pool;
  int default_threads = 0;
};

// Never destroyed, since other threads may be at work when the process exits.
State& process_state() {
  static State* const state = [] {
    // A child has none of its parent's threads, so it can neither join them nor wait for their locks.
    pthread_atfork(nullptr, nullptr, [] { new (&process_state()) State; });
    return new State;
  }();
  return *state;
}

}  // namespace

SharedPool::SharedPool(Stream stream, int64_t work) : pool_(&process_state().alone) {
  if (work < kLeastSharedWork || stream.threads == 1) return;
  State& state = process_state();
  lock_ = std::unique_lock(state.mutex);
  if (state.default_threads == 0) state.default_threads = default_thread_count();
  const int threads = stream.threads > 0 ? stream.threads : state.default_threads;
  if (!state.pool || state.pool->threads() != threads) state.pool.emplace(threads);
  pool_ = &*state.pool;
}

}  // namespace quern::cpu
