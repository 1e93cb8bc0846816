// Runs of the caller's tensors, whose types are known only at run time. Offsets and strides are in elements.
#pragma once

#include <span>

#include "quern/tensor.h"

namespace quern::cpu {

// For F32, F16 and BF16. Writing rounds to the nearest, and both keep infinities and NaN.
void read_floats(const ConstTensor& tensor, int64_t offset, int64_t stride, std::span<float> values);
void write_floats(std::span<const float> values, const Tensor& tensor, int64_t offset, int64_t stride);

// For I32 and I64.
inline int64_t read_index(const ConstTensor& tensor, int64_t offset) {
  if (tensor.type == DataType::kI32) return static_cast<const int32_t*>(tensor.data)[offset];
  return static_cast<const int64_t*>(tensor.data)[offset];
}

inline void write_index(int64_t index, const Tensor& tensor, int64_t offset) {
  if (tensor.type == DataType::kI32) {
    static_cast<int32_t*>(tensor.data)[offset] = static_cast<int32_t>(index);
  } else {
    static_cast<int64_t*>(tensor.data)[offset] = index;
  }
}

}  // namespace quern::cpu
