#include "backends/workbench.h"

#include <chrono>
#include <cstring>

#include "backends/cpu/memory.h"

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

 private:
  int threads_;
};

}  // namespace

std::unique_ptr<Workbench> open_workbench(int threads) { return std::make_unique<HostWorkbench>(threads); }

}  // namespace quern::cpu
