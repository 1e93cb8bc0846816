#pragma once

#include "backends/cuda/elements.cuh"

namespace quern::cuda {

// The expert of a choice (sort.h), or -1 if its id is out of range.
__device__ inline int expert_of(const ConstTensor& ids, int experts, int choice) {
  const int choices = static_cast<int>(ids.shape[3]);
  const int64_t id =
      load_index(ids.data, ids.type, choice / choices * ids.strides[2] + choice % choices * ids.strides[3]);
  return id >= 0 && id < experts ? static_cast<int>(id) : -1;
}

}  // namespace quern::cuda
