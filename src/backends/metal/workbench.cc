#include <chrono>
#include <cstring>

#include "backends/metal/backend.h"
#include "backends/metal/rows.h"

namespace quern::metal {
namespace {

class MetalWorkbench final : public Workbench {
 public:
  explicit MetalWorkbench(Gpu& gpu) : encoder_(gpu), sink_(gpu.allocate(1)) {}

  [[nodiscard]] Stream stream() const override { return {}; }
  Memory allocate(size_t bytes) override { return encoder_.gpu().allocate(bytes); }
  void wait() override { encoder_.wait(); }

  void copy(void* to, const void* from, size_t bytes) override {
    wait();
    std::memcpy(to, from, bytes);
  }

  std::function<double()> record(std::function<void()> work) override {
    return [this, work = std::move(work)] {
      wait();
      const auto start = std::chrono::steady_clock::now();
      work();
      wait();
      return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    };
  }

  void stream_copy(std::byte* to, const std::byte* from, size_t bytes) override {
    const Shape words{1, 1, 1, static_cast<int64_t>(bytes / sizeof(int32_t))};
    metal::copy(encoder_, {from, DataType::kI32, words}, {to, DataType::kI32, words});
    encoder_.submit();
  }

  void stream_read(const std::byte* from, size_t bytes) override {
    encoder_.dispatch({"peak_read"}, msl::PeakArguments{encoder_.address(from, bytes), sink()},
                      thread_grid(static_cast<int64_t>(bytes / 16 / msl::kPeakReads)));
    encoder_.submit();
  }

  // Quantized weights are multiplied as floats too.
  double multiply(bool /*is_quantized*/) override {
    constexpr int64_t kSimdgroups = 4096;
    encoder_.dispatch({"peak_multiply"}, msl::PeakArguments{.sink = sink()},
                      simdgroup_grid(kSimdgroups, msl::kPeakBytes));
    encoder_.submit();
    return 2.0 * 8 * 8 * 8 * msl::kPeakProducts * kSimdgroups;
  }

 private:
  msl::Address sink() { return encoder_.address(sink_.get(), 1); }

  Encoder encoder_;
  Memory sink_;
};

}  // namespace

std::unique_ptr<Workbench> open_workbench(Gpu& gpu) { return std::make_unique<MetalWorkbench>(gpu); }

}  // namespace quern::metal
