// Launches that may start while the previous kernel of the stream still runs, which hides the gap between them.
// Only Hopper's do.
#pragma once

#include <atomic>

#include "backends/cuda/form.h"
#include "backends/cuda/launch.h"

namespace quern::cuda {

// Before this, a kernel may touch only memory that never changes. It also lets the next kernel start.
__device__ inline void await_previous_kernel() {
  if constexpr (kIsHopper) asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" : : : "memory");
}

template <auto kKernel, class... Arguments>
void launch_overlapped(const Launch& launch, dim3 blocks, int threads, size_t shared_bytes,
                       const Arguments&... arguments) {
  static std::atomic<uint64_t> prepared_devices;
  if (const uint64_t device = uint64_t{1} << launch.device() % 64;
      shared_bytes > 48 << 10 && (prepared_devices & device) == 0) {
    check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, launch.shared_bytes()),
          "reserving shared memory");
    prepared_devices |= device;
  }
  cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t configuration{blocks,          dim3(threads), shared_bytes,
                                         launch.stream(), &overlap,      launch.is_hopper() ? 1U : 0U};
  check(cudaLaunchKernelEx(&configuration, kKernel, arguments...), "launching a kernel");
}

}  // namespace quern::cuda
