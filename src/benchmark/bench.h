// What the workloads share.
#pragma once

#include <array>

#include "benchmark/benchmark.h"
#include "benchmark/data.h"

namespace quern::benchmark {

struct Workload {
  double bytes = 0;
  Limit traffic = kCopy;
  double operations = 0;
  Limit arithmetic = kFloatMath;
  // A call whose data would stay in a cache has several sets of it, and takes them in turn.
  int turns = 1;
  std::function<void(int turn)> call;
};

class Bench {
 public:
  Bench(Device device, int threads, const Selection& selection, const Listener& listener);

  // Makes and times the workload, if its name is wanted.
  void measure(const std::string& name, const std::function<Workload()>& make);
  [[nodiscard]] bool has_measured() const { return peaks_[kCopy] > 0; }

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] bool is_gpu() const { return quern::is_gpu(device_); }
  [[nodiscard]] Stream stream() const { return workbench_->stream(); }
  [[nodiscard]] const Selection& selection() const { return selection_; }
  Data& data() { return data_; }
  // The size of a large tensor, which is several times that of the device's last cache.
  [[nodiscard]] int64_t large_bytes() const { return int64_t{is_gpu() ? 256 : 128} << 20; }
  // How many sets of this size make as much.
  [[nodiscard]] int turns_for(double bytes) const;

 private:
  void measure_peaks();
  double seconds_of(int calls, const std::function<void()>& call);

  Device device_;
  const Selection& selection_;
  const Listener& listener_;
  std::unique_ptr<Workbench> workbench_;
  Data data_;
  std::array<double, kLimits> peaks_{};
};

inline const char* name_of(DataType type) { return type == DataType::kF16 ? "f16" : "f32"; }
inline double bytes_of(const Tensor& tensor) {
  return static_cast<double>(tensor.shape.elements() * size_of(tensor.type));
}

void measure_rows(Bench& bench);
void measure_attention(Bench& bench);
void measure_products(Bench& bench);

}  // namespace quern::benchmark
