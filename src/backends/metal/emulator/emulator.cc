#include "backends/metal/emulator/emulator.h"

#include <fmt/core.h>

#include <algorithm>

#include "backends/cpu/free_memory.h"
#include "backends/draw.h"
#include "backends/metal/kernels/arguments.h"
#include "quern/error.h"

namespace quern::metal {
namespace {

// Larger buffers are left untouched, since tests use a few bytes of several gigabytes.
constexpr size_t kMaxPoisonedBytes = 16 << 20;
constexpr uint32_t kMaxGridSide = 65535;

void require_within(const char* what, size_t value, size_t most, size_t step = 1) {
  if (value == 0 || value > most || value % step != 0) {
    throw Error(fmt::format("{} is {}, but must be from {} to {}, in steps of {}", what, value, step, most, step));
  }
}

}  // namespace

Emulator::Emulator(EntryPoints kernels, BarrierWatch* watch) : kernels_(std::move(kernels)), watch_(watch) {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) {
    throw Error("the Metal emulator needs a processor with AVX2");
  }
}

size_t Emulator::free_memory() const { return cpu::free_memory(); }

std::shared_ptr<const Buffer> Emulator::new_buffer(size_t bytes) {
  struct Owner {
    explicit Owner(size_t bytes)
        : memory(bytes), view{memory.end() - bytes, bytes, reinterpret_cast<uintptr_t>(memory.end() - bytes)} {}

    GuardedMemory memory;
    Buffer view;
  };
  const auto owner = std::make_shared<Owner>(bytes);
  if (bytes <= kMaxPoisonedBytes) owner->memory.poison();
  return {owner, &owner->view};
}

void Emulator::submit(Work work, void* /*queue*/) {
  const Emulation emulation;
  for (const Dispatch& dispatch : work.dispatches) {
    try {
      run(emulation, dispatch);
    } catch (const Error& error) {
      throw Error(fmt::format("the kernel {}: {}", dispatch.kernel.entry(), error.what()));
    }
  }
}

void Emulator::run(const Emulation& emulation, const Dispatch& dispatch) {
  const auto kernel = kernels_.find(dispatch.kernel.entry());
  if (kernel == kernels_.end()) throw Error("there is none of that name");
  require_within("the number of threads", dispatch.threads, msl::kMaxThreads, msl::kLanes);
  require_within("the size of threadgroup memory", dispatch.group_bytes, kMaxGroupBytes, kGroupBytesStep);
  require_within("the size of the arguments", dispatch.arguments.size(), kMaxArgumentBytes);
  require_within("the grid's width", dispatch.grid_width, kMaxGridSide);
  require_within("the grid's height", dispatch.grid_height, kMaxGridSide);

  std::byte* arguments = arguments_.end() - dispatch.arguments.size();
  std::ranges::copy(dispatch.arguments, arguments);
  std::byte* memory = group_memory_.end() - dispatch.group_bytes;
  const Uint2 grid = {dispatch.grid_width, dispatch.grid_height};
  const uint32_t count = dispatch.grid_width * dispatch.grid_height;
  const bool is_backwards = scramble(groups_run_) >> 63 != 0;
  for (uint32_t i = 0; i < count; ++i) {
    const uint32_t number = is_backwards ? count - 1 - i : i;
    std::fill_n(memory, dispatch.group_bytes, std::byte{0xff});
    emulation.run({kernel->second, arguments, &dispatch.groups, memory,
                   Uint2{number % dispatch.grid_width, number / dispatch.grid_width}, grid,
                   static_cast<uint32_t>(dispatch.threads), scramble(groups_run_++), watch_});
  }
}

std::unique_ptr<Gpu> open_emulator() { return std::make_unique<Emulator>(); }

}  // namespace quern::metal
