#include "backends/workbench.h"

#include <chrono>
#include <cstring>
#include <limits>

#include "backends/cpu/memory.h"
#include "backends/cpu/peak_kernels.h"
#include "backends/cpu/shared_pool.h"

namespace quern::cpu {
namespace {

class HostWorkbench final : public Workbench {
 public:
  explicit HostWorkbench(int threads) : threads_(threads) {}

  [[nodiscard]] Stream stream() const override { return {.threads = threads_}; }

  Memory allocate(size_t bytes) override {
    const auto buffer = std::make_shared<Buffer>();
    return {buffer, buffer->reserve<std::byte>(bytes)};
  }

  void copy(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }
  void wait() override {}

  std::function<double()> record(std::function<void()> work) override {
    return [work = std::move(work)] {
      const auto start = std::chrono::steady_clock::now();
      work();
      return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    };
  }

  void stream_copy(std::byte* to, const std::byte* from, size_t bytes) override {
    share(bytes, [&](size_t first, size_t count) { std::memcpy(to + first, from + first, count); });
  }

  void stream_read(const std::byte* from, size_t bytes) override {
    share(bytes, [&](size_t first, size_t count) { kernels_.read(from + first, count); });
  }

  double multiply(bool is_quantized) override {
    const SharedPool pool(stream(), std::numeric_limits<int64_t>::max());
    std::atomic<int64_t> operations = 0;
    pool->for_each(16 * pool->threads(), [&](int64_t /*task*/, int /*thread*/) {
      operations += (is_quantized ? kernels_.multiply_bytes : kernels_.multiply_floats)();
    });
    return static_cast<double>(operations);
  }

 private:
  // Gives each thread a run of whole pages.
  void share(size_t bytes, const std::function<void(size_t first, size_t count)>& work) const {
    const SharedPool pool(stream(), static_cast<int64_t>(bytes));
    const auto start = [&](int64_t task) { return bytes / kPeakReadBytes * task / pool->threads() * kPeakReadBytes; };
    pool->for_each(pool->threads(), [&](int64_t task, int) { work(start(task), start(task + 1) - start(task)); });
  }

  int threads_;
  const PeakKernels& kernels_ = peak_kernels_for(chosen_target());
};

}  // namespace

std::unique_ptr<Workbench> open_workbench(int threads) { return std::make_unique<HostWorkbench>(threads); }

}  // namespace quern::cpu
