#include "backends/cpu/rows/row_kernels.h"

#define HWY_TARGET_INCLUDE "backends/cpu/rows/row_kernels.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/elementwise-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quern::cpu::HWY_NAMESPACE {

constexpr RowKernels kRowKernels{.normalize = normalize, .activate = activate};

}  // namespace quern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace quern::cpu {

const RowKernels& row_kernels_for(Target target) { return QUERN_FOR_TARGET(target, kRowKernels); }

}  // namespace quern::cpu
#endif
