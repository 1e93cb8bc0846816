#include <fmt/core.h>

#include <array>
#include <nlohmann/json.hpp>

#include "backends/devices.h"
#include "cli/commands.h"
#include "cli/console.h"

namespace quern::cli {
namespace {

using benchmark::Limit;
using benchmark::Measurement;

constexpr std::array<const char*, benchmark::kLimits> kLimitNames = {"copy", "read", "float", "quantized"};

bool is_traffic(Limit limit) { return limit == benchmark::kCopy || limit == benchmark::kRead; }

std::string rate_text(Limit limit, double per_second) {
  return fmt::format("{:>10.1f} {:<5}", per_second / 1e9, is_traffic(limit) ? "GB/s" : "Gop/s");
}

void print_table(Device device, int threads, const benchmark::Selection& selection) {
  const auto on_peak = [&](Limit limit, double per_second) {
    if (limit == benchmark::kCopy) print(describe(device) + '\n');
    print(fmt::format("{:<56}{}\n", fmt::format("{} peak", kLimitNames[limit]), rate_text(limit, per_second)));
  };
  const auto on_measurement = [](const Measurement& row) {
    const double amount = is_traffic(row.limit) ? row.bytes : row.operations;
    print(fmt::format("{:<44}{:>9.1f} us{}{:>4.0f}% of {}\n", row.name, row.seconds * 1e6,
                      rate_text(row.limit, amount / row.seconds), 100 * row.share, kLimitNames[row.limit]));
  };
  benchmark::run(device, threads, selection, {on_peak, on_measurement});
}

void print_json(Device device, int threads, const benchmark::Selection& selection) {
  nlohmann::ordered_json report = {{"device", describe(device)}};
  const auto on_peak = [&](Limit limit, double per_second) { report["peaks"][kLimitNames[limit]] = per_second; };
  const auto on_measurement = [&](const Measurement& row) {
    report["rows"].push_back({{"name", row.name},
                              {"seconds", row.seconds},
                              {"bytes", row.bytes},
                              {"operations", row.operations},
                              {"limit", kLimitNames[row.limit]},
                              {"share", row.share}});
  };
  benchmark::run(device, threads, selection, {on_peak, on_measurement});
  print(report.dump() + '\n');
}

}  // namespace

void bench_operations(const BenchArguments& arguments, const benchmark::Selection& selection) {
  const auto [device, passed_over] = choose_device(parse_device(arguments.model.device));
  tell_passed_over(passed_over);
  (arguments.json ? print_json : print_table)(device, arguments.model.threads, selection);
}

}  // namespace quern::cli
