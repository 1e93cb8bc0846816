// Runs the kernels' own source on the CPU, one threadgroup at a time, and refuses what an Apple GPU would.
#pragma once

#include "backends/metal/emulator/guarded_memory.h"
#include "backends/metal/emulator/threadgroup.h"
#include "backends/metal/gpu.h"

namespace quern::metal {

using EntryPoints = std::map<std::string, EntryPoint*>;

// Those of both libraries. The build writes this function.
EntryPoints entry_points();

class Emulator : public Gpu {
 public:
  explicit Emulator(EntryPoints kernels = entry_points(), BarrierWatch* watch = nullptr);

  [[nodiscard]] std::string name() const override { return "no GPU"; }
  [[nodiscard]] size_t free_memory() const override;
  // The work is done, or has thrown, when this returns.
  void submit(Work work, void* queue) override;
  void wait(void* /*queue*/) override {}

 private:
  std::shared_ptr<const Buffer> new_buffer(size_t bytes) override;
  void run(const Emulation& emulation, const Dispatch& dispatch);

  EntryPoints kernels_;
  BarrierWatch* watch_;
  GuardedMemory arguments_{kMaxArgumentBytes}, group_memory_{kMaxGroupBytes};
  uint64_t groups_run_ = 0;
};

}  // namespace quern::metal
