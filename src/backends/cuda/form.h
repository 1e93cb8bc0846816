// Kernels are compiled in two forms. Hopper's has bulk copies, wgmma, clusters and overlapping launches. The portable
// one has only what compute capability 8.0 does.
#pragma once

namespace quern::cuda {

// For device code. The host asks Launch::is_hopper().
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ != 900
constexpr bool kIsHopper = false;
#else
constexpr bool kIsHopper = true;
#endif

// All that a block has on consumer cards. The portable form keeps to it everywhere, so that any card tests it for all.
constexpr int kPortableSharedBytes = 99 << 10;

enum class Form { kNone, kPortable, kHopper };

// Of the kernels that the driver picks for the current device.
Form loaded_form();

}  // namespace quern::cuda
