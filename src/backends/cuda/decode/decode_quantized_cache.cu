#include "backends/cuda/decode/decode_kernel.cuh"

namespace quern::cuda {

DecodeFunction decode_quantized_cache() { return decode<true, false, CacheType::kQ8_0>; }

}  // namespace quern::cuda
