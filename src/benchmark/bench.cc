#include "benchmark/bench.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "quern/error.h"

namespace quern::benchmark {
namespace {

constexpr int kMostTurns = 256, kMostCalls = 64;

}  // namespace

Bench::Bench(Device device, int threads, const Selection& selection, const Listener& listener)
    : device_(device),
      selection_(selection),
      listener_(listener),
      workbench_(open_workbench(device, threads)),
      data_(*workbench_, device) {}

int Bench::turns_for(double bytes) const {
  return static_cast<int>(std::min<double>(std::ceil(static_cast<double>(large_bytes()) / bytes), kMostTurns));
}

// The median of three runs, after one that loads kernels and touches memory.
double Bench::seconds_of(int calls, const std::function<void()>& call) {
  const std::function<double()> run = workbench_->record([&] {
    for (int i = 0; i < calls; ++i) call();
  });
  run();
  std::array seconds = {run(), run(), run()};
  std::ranges::sort(seconds);
  return seconds[1] / calls;
}

void Bench::measure_peaks() {
  const int64_t bytes = large_bytes();
  const auto input = [&](int slot) {
    return static_cast<const std::byte*>(data_.input(DataType::kF32, {bytes / 4}, slot).data);
  };
  const std::array from = {input(0), input(1)};
  auto* to = static_cast<std::byte*>(data_.output(DataType::kF32, {bytes / 4}).data);
  // A limit is the best that was seen, since other work on the machine can only lower it.
  const auto raise = [&](Limit limit, const std::function<double()>& call) {
    double amount = 0;
    for (int attempt = 0; attempt < 3; ++attempt) {
      const double seconds = seconds_of(is_gpu() ? 8 : 1, [&] { amount = call(); });
      peaks_[limit] = std::max(peaks_[limit], amount / seconds);
    }
  };
  size_t turn = 0;
  raise(kCopy, [&] { return workbench_->copy(to, from[0], bytes), 2 * bytes; });
  raise(kCopy, [&] { return workbench_->stream_copy(to, from[0], bytes), 2 * bytes; });
  raise(kRead, [&] { return workbench_->stream_read(from[turn++ % from.size()], bytes), bytes; });
  raise(kFloatMath, [&] { return workbench_->multiply(false); });
  if (is_gpu()) {
    peaks_[kQuantizedMath] = peaks_[kFloatMath];
  } else {
    raise(kQuantizedMath, [&] { return workbench_->multiply(true); });
  }
  for (const Limit limit : {kCopy, kRead, kFloatMath, kQuantizedMath}) listener_.on_peak(limit, peaks_[limit]);
}

void Bench::measure(const std::string& name, const std::function<Workload()>& make) {
  const auto is_in_name = [&](const std::string& part) { return name.find(part) != std::string::npos; };
  if (!selection_.wanted.empty() && std::ranges::none_of(selection_.wanted, is_in_name)) return;
  if (!has_measured()) measure_peaks();

  const Workload workload = make();
  const double traffic_seconds = workload.bytes / peaks_[workload.traffic];
  const double arithmetic_seconds = workload.operations / peaks_[workload.arithmetic];
  const double least_seconds = std::max(traffic_seconds, arithmetic_seconds);
  const double run_seconds = is_gpu() ? 1e-3 : 5e-3;
  auto calls = static_cast<int>(std::min<double>(std::ceil(run_seconds / least_seconds), kMostCalls));
  // A graph is replayed from its start, so it has whole rounds.
  if (is_gpu()) calls = (calls + workload.turns - 1) / workload.turns * workload.turns;
  int turn = 0;
  const double seconds = seconds_of(calls, [&] { workload.call(turn++ % workload.turns); });
  listener_.on_measurement({name, seconds, workload.bytes, workload.operations,
                            traffic_seconds >= arithmetic_seconds ? workload.traffic : workload.arithmetic,
                            least_seconds / seconds});
}

void run(Device device, int threads, const Selection& selection, const Listener& listener) {
  Bench bench(device, threads, selection, listener);
  measure_rows(bench);
  measure_attention(bench);
  measure_products(bench);
  if (!bench.has_measured()) {
    throw Error(fmt::format("no row of the benchmark has '{}' in its name", fmt::join(selection.wanted, "' or '")));
  }
}

}  // namespace quern::benchmark
