#include "backends/cpu/kernels.h"

// The sets left out would add build time and no speed, or have vectors whose size isn't known when compiling.
#ifndef HWY_DISABLED_TARGETS
#define HWY_DISABLED_TARGETS \
  (HWY_AVX10_2 | HWY_AVX3_SPR | HWY_AVX3_ZEN4 | HWY_SSE4 | HWY_SSSE3 | HWY_NEON | HWY_ALL_SVE | HWY_RVV)
#endif
#define HWY_TARGET_INCLUDE "backends/cpu/kernels.cc"
#include <hwy/foreach_target.h>

#include <hwy/targets.h>

#include "backends/cpu/attention-inl.h"
#include "backends/cpu/integer_products-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quern::cpu::HWY_NAMESPACE {

FormatKernels for_format(Format format) {
  FormatKernels kernels{};
  visit_format(format, [&]<class Block>(std::type_identity<Block>) {
    if constexpr (Block::kClass == CodeClass::kFloat) {
      kernels = float_kernels<Block>();
    } else {
      kernels = integer_kernels<Block>();
    }
  });
  return kernels;
}

constexpr Kernels kKernels{.name = HWY_TARGET == HWY_AVX3_DL     ? "avx512-vnni"
                                   : HWY_TARGET == HWY_AVX3      ? "avx512"
                                   : HWY_TARGET == HWY_AVX2      ? "avx2"
                                   : HWY_TARGET == HWY_NEON_BF16 ? "neon-dot"
                                                                 : "portable",
                           .tile_rows = kLanes,
                           .panel_rows = kPanelRows,
                           .for_format = for_format,
                           .normalize = normalize,
                           .activate = activate,
                           .deliver = deliver,
                           .steer_key = steer_key,
                           .to_halves = to_halves,
                           .attend = attend,
                           .merge = merge};

}  // namespace quern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
#include <map>

namespace quern::cpu {

std::vector<const Kernels*> supported_kernels() {
#define QUERN_ENTRY(target, space) {target, &space::kKernels},
  const std::map<int64_t, const Kernels*> compiled{HWY_VISIT_TARGETS(QUERN_ENTRY)};
#undef QUERN_ENTRY
  std::vector<const Kernels*> supported;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) supported.push_back(compiled.at(target));
  return supported;
}

}  // namespace quern::cpu
#endif
