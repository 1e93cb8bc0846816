#include "backends/devices.h"

#include <fmt/format.h>

#include <charconv>
#include <vector>

#include "backends/cpu/cpu_executor.h"
#include "backends/cpu/free_memory.h"
#include "backends/cuda/cuda_executor.h"
#include "backends/operations.h"
#include "backends/reference/reference_executor.h"
#include "backends/workbench.h"
#include "quern/error.h"

namespace quern {
namespace {

// Without the CUDA backend, its functions are declared but may be named only in discarded branches.
constexpr bool kHasCuda = QUERN_CUDA;

int gpu_count() {
  if constexpr (kHasCuda) return cuda::device_count();
  return 0;
}

std::optional<int> parse_index(std::string_view digits) {
  int index = 0;
  const char* end = digits.data() + digits.size();
  const auto [stop, error] = std::from_chars(digits.data(), end, index);
  return error == std::errc{} && stop == end && index >= 0 ? std::optional(index) : std::nullopt;
}

size_t step_bytes(const AttentionStep& step) {
  return step.query.weights.bytes() + step.key.weights.bytes() + step.value.weights.bytes() +
         step.output.weights.bytes();
}

size_t step_bytes(const FeedForwardStep& step) {
  return (step.gate ? step.gate->weights.bytes() : 0) + step.up.weights.bytes() + step.down.weights.bytes();
}

size_t step_bytes(const ExpertStep& step) {
  return step.router.weights.bytes() + step.gate.bytes() + step.up.bytes() + step.down.bytes();
}

std::optional<std::string> lack_of_memory(Device device, const Plan& plan) {
  const size_t needed = weight_bytes(plan);
  const size_t available = free_memory(device);
  if (needed <= available) return std::nullopt;
  return fmt::format("the weights take {} MiB and {} MiB are free", needed >> 20, available >> 20);
}

void require_usable(Device device, const Plan* plan) {
  if (const auto reason = obstacle(device, plan)) throw Error(fmt::format("{}: {}", to_string(device), *reason));
}

DeviceChoice choose(std::optional<Device> wanted, const Plan* plan) {
  if (wanted) {
    require_usable(*wanted, plan);
    return {*wanted};
  }
  std::vector<std::string> reasons;
  for (int index = 0; index < gpu_count(); ++index) {
    const Device gpu{DeviceKind::kCuda, index};
    auto reason = obstacle(gpu, plan);
    if (!reason && plan != nullptr) reason = lack_of_memory(gpu, *plan);
    if (!reason) return {gpu};
    reasons.push_back(fmt::format("{}: {}", describe(gpu), *reason));
  }
  return {Device{DeviceKind::kCpu}, fmt::format("{}", fmt::join(reasons, "; "))};
}

}  // namespace

std::optional<Device> parse_device(std::string_view name) {
  if (name == "auto") return std::nullopt;
  if (name == "cpu") return Device{DeviceKind::kCpu};
  if (name == "cuda") return Device{DeviceKind::kCuda};
  if (name == "reference") return Device{DeviceKind::kReference};
  if (constexpr std::string_view kPrefix = "cuda:"; name.starts_with(kPrefix)) {
    if (const auto index = parse_index(name.substr(kPrefix.size()))) return Device{DeviceKind::kCuda, *index};
  }
  const char* problem =
      name == "metal" || name == "metal-emulator" ? "Quern has no Metal backend, so there is no" : "unknown";
  throw Error(fmt::format("{} device '{}': use auto, cpu, cuda, cuda:N or reference", problem, name));
}

std::string to_string(Device device) {
  if (device.kind == DeviceKind::kCuda) return fmt::format("cuda:{}", device.index);
  return device.kind == DeviceKind::kCpu ? "cpu" : "reference";
}

std::string describe(Device device) {
  if constexpr (kHasCuda) {
    if (device.kind == DeviceKind::kCuda && device.index < gpu_count()) {
      return fmt::format("{} ({})", to_string(device), cuda::device_name(device.index));
    }
  }
  return to_string(device);
}

std::optional<std::string> obstacle(Device device, [[maybe_unused]] const Plan* plan) {
  if (device.kind != DeviceKind::kCuda) return std::nullopt;
  if constexpr (kHasCuda) {
    const int count = gpu_count();
    if (count == 0) return "no NVIDIA GPU with a working driver was found";
    if (device.index < 0 || device.index >= count)
      return fmt::format("the last GPU of this machine is cuda:{}", count - 1);
    return cuda::obstacle(device.index, plan);
  }
  return "this build of Quern has no CUDA backend";
}

size_t free_memory(Device device) {
  if (device.kind != DeviceKind::kCuda) return cpu::free_memory();
  if constexpr (kHasCuda) {
    if (device.index < gpu_count()) return cuda::free_memory(device.index);
  }
  return 0;
}

size_t weight_bytes(const Plan& plan) {
  size_t bytes = plan.token_embedding.bytes();
  if (plan.position_embedding) bytes += plan.position_embedding->bytes();
  if (plan.output.weights.data != plan.token_embedding.data) bytes += plan.output.weights.bytes();
  for (const Step& step : plan.steps) bytes += std::visit([](const auto& kind) { return step_bytes(kind); }, step);
  return bytes;
}

DeviceChoice choose_device(std::optional<Device> wanted, const Plan& plan) { return choose(wanted, &plan); }
DeviceChoice choose_device(std::optional<Device> wanted) { return choose(wanted, nullptr); }

Operations operations_of(Device device) {
  if (device.kind == DeviceKind::kCpu)
    return {cpu::row_operations(), cpu::product_operations(), cpu::attention_operations()};
  if (device.kind == DeviceKind::kCuda) {
    thread_local std::optional<Device> usable;  // asking the driver takes longer than a small operation
    if (usable != device) require_usable(device, nullptr);
    usable = device;
    if constexpr (kHasCuda) return {cuda::row_operations(), cuda::product_operations(), cuda::attention_operations()};
  }
  return {reference::row_operations(), reference::product_operations(), reference::attention_operations()};
}

std::unique_ptr<Workbench> open_workbench(Device device, int threads) {
  require_usable(device, nullptr);
  if constexpr (kHasCuda) {
    if (device.kind == DeviceKind::kCuda) return cuda::open_workbench(device);
  }
  return cpu::open_workbench(threads);
}

std::unique_ptr<Executor> compile(const Plan& plan, const ExecutorOptions& options, Device device) {
  require_usable(device, &plan);
  if constexpr (kHasCuda) {
    if (device.kind == DeviceKind::kCuda) return cuda::compile(plan, options, device.index);
  }
  return device.kind == DeviceKind::kCpu ? cpu::compile(plan, options) : reference::compile(plan, options);
}

}  // namespace quern
