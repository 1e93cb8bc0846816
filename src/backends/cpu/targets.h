// The instruction sets that kernels are compiled for. A Highway translation unit includes this before any other
// Highway header, defines a table of kernels in HWY_NAMESPACE, and picks among the tables with QUERN_FOR_TARGET.
#pragma once

// The sets left out would add build time and no speed, or have vectors whose size isn't known when compiling.
#ifndef HWY_DISABLED_TARGETS
#define HWY_DISABLED_TARGETS \
  (HWY_AVX10_2 | HWY_AVX3_SPR | HWY_AVX3_ZEN4 | HWY_SSE4 | HWY_SSSE3 | HWY_NEON | HWY_ALL_SVE | HWY_RVV)
#endif

#include <array>
#include <cstddef>
#include <string_view>
#include <vector>

// The object or function `name` of a supported target's namespace.
#define QUERN_FOR_TARGET(target, name)                                                                     \
  (*std::array<decltype(&HWY_STATIC_DISPATCH(name)), 5>{HWY_CHOOSE_AVX3_DL(name), HWY_CHOOSE_AVX3(name),   \
                                                        HWY_CHOOSE_AVX2(name), HWY_CHOOSE_NEON_BF16(name), \
                                                        &HWY_STATIC_DISPATCH(name)}[static_cast<size_t>(target)])

namespace quern::cpu {

enum class Target { kAvx512Vnni, kAvx512, kAvx2, kNeonDot, kPortable };

std::string_view name_of(Target target);
// Those that are compiled and that this processor runs, fastest first.
std::vector<Target> supported_targets();
// Throws if no supported target has this name.
Target target_named(std::string_view name);
// The one that the environment variable QUERN_CPU_TARGET names at the first call, or else the fastest.
Target chosen_target();

}  // namespace quern::cpu
