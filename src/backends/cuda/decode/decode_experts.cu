#include "backends/cuda/decode/decode_kernel.cuh"

namespace quern::cuda {

DecodeFunction decode_experts() { return decode<true, false, CacheType::kF16>; }

}  // namespace quern::cuda
