#include "backends/cuda/decode/decode_kernel.cuh"

namespace quern::cuda {

DecodeFunction decode_pooled() { return decode<false, true, CacheType::kF16>; }

}  // namespace quern::cuda
