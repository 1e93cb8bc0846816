#include "backends/devices.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <charconv>
#include <vector>

#include "backends/cpu/cpu_executor.h"
#include "backends/cpu/free_memory.h"
#include "backends/cuda/cuda_executor.h"
#include "backends/matrices.h"
#include "backends/metal/backend.h"
#include "backends/operations.h"
#include "backends/reference/reference_executor.h"
#include "backends/workbench.h"
#include "quern/error.h"
#include "quern/metal.h"

namespace quern {
namespace {

// Without the CUDA backend, its functions are declared but may be named only in discarded branches.
constexpr bool kHasCuda = QUERN_CUDA;

constexpr std::array<std::pair<std::string_view, DeviceKind>, 5> kNames{{{"cpu", DeviceKind::kCpu},
                                                                         {"cuda", DeviceKind::kCuda},
                                                                         {"metal", DeviceKind::kMetal},
                                                                         {"metal-emulator", DeviceKind::kMetalEmulator},
                                                                         {"reference", DeviceKind::kReference}}};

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
  std::vector<Device> gpus(gpu_count(), {DeviceKind::kCuda});
  for (int index = 0; Device & gpu : gpus) gpu.index = index++;
  if (metal::has_apple_backend()) gpus.push_back({DeviceKind::kMetal});
  return choose_among(gpus, plan);
}

metal::Gpu& metal_gpu(Device device) {
  if (!is_metal(device)) throw Error(fmt::format("{} is not a Metal device", to_string(device)));
  require_usable(device, nullptr);
  return metal::gpu_of(device);
}

}  // namespace

std::optional<Device> parse_device(std::string_view name) {
  if (name == "auto") return std::nullopt;
  for (const auto& [own, kind] : kNames) {
    if (name == own) return Device{kind};
  }
  if (constexpr std::string_view kPrefix = "cuda:"; name.starts_with(kPrefix)) {
    if (const auto index = parse_index(name.substr(kPrefix.size()))) return Device{DeviceKind::kCuda, *index};
  }
  throw Error(
      fmt::format("unknown device '{}': use auto, cpu, cuda, cuda:N, metal, metal-emulator or reference", name));
}

std::string to_string(Device device) {
  if (device.kind == DeviceKind::kCuda) return fmt::format("cuda:{}", device.index);
  for (const auto& [name, kind] : kNames) {
    if (kind == device.kind) return std::string(name);
  }
  return "an unknown device";
}

std::string describe(Device device) {
  if (device.kind == DeviceKind::kMetal && !obstacle(device))
    return fmt::format("metal ({})", metal_gpu(device).name());
  if constexpr (kHasCuda) {
    if (device.kind == DeviceKind::kCuda && device.index < gpu_count()) {
      return fmt::format("{} ({})", to_string(device), cuda::device_name(device.index));
    }
  }
  return to_string(device);
}

std::optional<std::string> obstacle(Device device, const Plan* plan) {
  if (is_metal(device)) return metal::obstacle(device, plan);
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
  if (is_metal(device)) return obstacle(device) ? 0 : metal_gpu(device).free_memory();
  if (device.kind != DeviceKind::kCuda) return cpu::free_memory();
  if constexpr (kHasCuda) {
    if (device.index < gpu_count()) return cuda::free_memory(device.index);
  }
  return 0;
}

size_t weight_bytes(const Plan& plan) {
  size_t bytes = 0;
  for (const Matrix& matrix : matrices_of(plan)) bytes += matrix.bytes();
  return bytes;
}

DeviceChoice choose_among(std::span<const Device> gpus, const Plan* plan) {
  std::vector<std::string> reasons;
  for (const Device gpu : gpus) {
    auto reason = obstacle(gpu, plan);
    if (!reason && plan != nullptr) reason = lack_of_memory(gpu, *plan);
    if (!reason && is_metal(gpu)) reason = metal::self_check(metal_gpu(gpu), plan);
    if (!reason) return {gpu};
    reasons.push_back(fmt::format("{}: {}", describe(gpu), *reason));
  }
  return {Device{DeviceKind::kCpu}, fmt::format("{}", fmt::join(reasons, "; "))};
}

DeviceChoice choose_device(std::optional<Device> wanted, const Plan& plan) { return choose(wanted, &plan); }
DeviceChoice choose_device(std::optional<Device> wanted) { return choose(wanted, nullptr); }

Operations operations_of(Device device) {
  if (device.kind == DeviceKind::kCpu)
    return {cpu::row_operations(), cpu::product_operations(), cpu::attention_operations()};
  if (is_gpu(device)) {
    thread_local std::optional<Device> usable;  // asking the driver takes longer than a small operation
    if (usable != device) require_usable(device, nullptr);
    usable = device;
    if (is_metal(device)) return metal::operations_of(device);
    if constexpr (kHasCuda) return {cuda::row_operations(), cuda::product_operations(), cuda::attention_operations()};
  }
  return {reference::row_operations(), reference::product_operations(), reference::attention_operations()};
}

std::unique_ptr<Workbench> open_workbench(Device device, int threads) {
  require_usable(device, nullptr);
  if (is_metal(device)) return metal::open_workbench(metal_gpu(device));
  if constexpr (kHasCuda) {
    if (device.kind == DeviceKind::kCuda) return cuda::open_workbench(device);
  }
  return cpu::open_workbench(threads);
}

std::unique_ptr<Executor> compile(const Plan& plan, const ExecutorOptions& options, Device device) {
  require_usable(device, &plan);
  if (is_metal(device)) return metal::compile(plan, options, metal_gpu(device));
  if constexpr (kHasCuda) {
    if (device.kind == DeviceKind::kCuda) return cuda::compile(plan, options, device.index);
  }
  return device.kind == DeviceKind::kCpu ? cpu::compile(plan, options) : reference::compile(plan, options);
}

std::shared_ptr<std::byte> metal::allocate(Device device, size_t bytes) { return metal_gpu(device).allocate(bytes); }
void metal::wait(Device device, Stream stream) { metal_gpu(device).wait(stream.handle); }

}  // namespace quern
