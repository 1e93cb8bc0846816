#include "backends/cpu/attention_kernels.h"

#define HWY_TARGET_INCLUDE "backends/cpu/attention_kernels.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/attention-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quern::cpu::HWY_NAMESPACE {

constexpr AttentionKernels kAttentionKernels{
    .steer_key = steer_key, .to_halves = to_halves, .attend = attend, .merge = merge};

}  // namespace quern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace quern::cpu {

const AttentionKernels& attention_kernels_for(Target target) { return QUERN_FOR_TARGET(target, kAttentionKernels); }

}  // namespace quern::cpu
#endif
