#include "backends/metal/backend.h"

#include <fmt/core.h>

#include "backends/metal/kernels/arguments.h"
#include "quern/error.h"

namespace quern::metal {
namespace {

// The function that opens a GPU which the build lacks may be named only in a discarded branch.
constexpr bool kHasAppleGpu = QUERN_METAL, kHasEmulator = QUERN_METAL_EMULATOR;

std::unique_ptr<Gpu> open(DeviceKind kind) {
  if (kind == DeviceKind::kMetal) {
    if constexpr (kHasAppleGpu) return open_apple_gpu();
    throw Error("this build of Quern has no Metal backend, which needs a Mac");
  }
  if constexpr (kHasEmulator) return open_emulator();
  throw Error("this build of Quern has no Metal emulator, which needs clang on x86-64 Linux");
}

struct Opened {
  explicit Opened(DeviceKind kind) {
    try {
      gpu = open(kind).release();
    } catch (const Error& error) {
      failure = error.what();
    }
  }

  Gpu* gpu = nullptr;  // never closed, since a program's static objects may hold its memory
  std::string failure;
};

const Opened& opened(DeviceKind kind) {
  if (kind == DeviceKind::kMetal) {
    static const Opened apple(kind);
    return apple;
  }
  static const Opened emulator(kind);
  return emulator;
}

}  // namespace

bool has_apple_backend() { return kHasAppleGpu; }

std::optional<std::string> obstacle(Device device, const Plan* plan) {
  if (const Opened& own = opened(device.kind); own.gpu == nullptr) return own.failure;
  if (plan == nullptr) return std::nullopt;
  for (const Step& step : plan->steps) {
    const auto* attention = std::get_if<AttentionStep>(&step);
    if (attention != nullptr && attention->head_size > msl::kMaxHeadSize) {
      return fmt::format("the model's heads have {} elements, but the most is {}", attention->head_size,
                         msl::kMaxHeadSize);
    }
  }
  return std::nullopt;
}

Gpu& gpu_of(Device device) {
  const Opened& own = opened(device.kind);
  if (own.gpu == nullptr) throw Error(own.failure);
  return *own.gpu;
}

}  // namespace quern::metal
