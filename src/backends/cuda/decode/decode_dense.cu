#include "backends/cuda/decode/decode_kernel.cuh"

namespace quern::cuda {

DecodeFunction decode_dense() { return decode<false, false, CacheType::kF16>; }

}  // namespace quern::cuda
