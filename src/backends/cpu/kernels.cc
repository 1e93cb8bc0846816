#include "backends/cpu/kernels.h"

#define HWY_TARGET_INCLUDE "backends/cpu/kernels.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/float_tiles-inl.h"
#include "backends/cpu/integer_products-inl.h"
#include "formats/formats.h"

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

constexpr Kernels kKernels{.tile_rows = kLanes, .panel_rows = kPanelRows, .for_format = for_format, .deliver = deliver};

}  // namespace quern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace quern::cpu {

const Kernels& kernels_for(Target target) { return QUERN_FOR_TARGET(target, kKernels); }

}  // namespace quern::cpu
#endif
