// Loads and stores of the caller's tensors, whose types are known only at run time. Offsets are in elements.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "backends/cuda/launch.h"

namespace quern::cuda {

// For I32 and I64.
__device__ inline int64_t load_index(const void* data, DataType type, int64_t offset) {
  return type == DataType::kI32 ? static_cast<const int32_t*>(data)[offset] : static_cast<const int64_t*>(data)[offset];
}

__device__ inline void store_index(void* data, DataType type, int64_t offset, int64_t index) {
  if (type == DataType::kI32) {
    static_cast<int32_t*>(data)[offset] = static_cast<int32_t>(index);
  } else {
    static_cast<int64_t*>(data)[offset] = index;
  }
}

// The rest is for F32, F16 and BF16.

// Two numbers of 16 bits, the first in the low half.
__device__ inline float2 widen_pair(uint32_t bits, DataType type) {
  if (type == DataType::kBF16) return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000)};
  return __half22float2(*reinterpret_cast<const half2*>(&bits));
}

__device__ inline uint32_t narrow_pair(float first, float second, DataType type) {
  if (type == DataType::kBF16) {
    const nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    return *reinterpret_cast<const uint32_t*>(&pair);
  }
  const half2 pair = __floats2half2_rn(first, second);
  return *reinterpret_cast<const uint32_t*>(&pair);
}

// kCount neighbours (1, 2, 4 or 8) as memory has them. Their address is aligned to their size, or to 16 bytes.
// Converting waits for a load, so a thread that wants several loads in flight fetches all before it widens any.
template <int kCount>
class Elements {
 public:
  __device__ void fetch(const void* data, DataType type, int64_t offset) {
    if (type == DataType::kF32) {
      fetch_words<kCount>(static_cast<const uint32_t*>(data) + offset);
    } else if constexpr (kCount == 1) {
      words_[0] = static_cast<const uint16_t*>(data)[offset];
    } else {
      fetch_words<kCount / 2>(static_cast<const uint16_t*>(data) + offset);
    }
  }

  __device__ void widen(DataType type, float (&values)[kCount]) const {
    if (type == DataType::kF32) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = __uint_as_float(words_[i]);
      return;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float2 pair = widen_pair(words_[i / 2], type);
      values[i] = i % 2 == 0 ? pair.x : pair.y;
    }
  }

  __device__ static void store(void* data, DataType type, int64_t offset, const float (&values)[kCount]) {
    if (type == DataType::kF32) {
      store_words<kCount>(static_cast<uint32_t*>(data) + offset, [&](int i) { return __float_as_uint(values[i]); });
    } else if constexpr (kCount == 1) {
      static_cast<uint16_t*>(data)[offset] = narrow_pair(values[0], 0, type);
    } else {
      store_words<kCount / 2>(static_cast<uint16_t*>(data) + offset,
                              [&](int i) { return narrow_pair(values[2 * i], values[2 * i + 1], type); });
    }
  }

 private:
  template <int kWords>
  struct alignas(kWords < 4 ? 4 * kWords : 16) Words {
    uint32_t at[kWords];
  };

  template <int kWords>
  __device__ void fetch_words(const void* address) {
    const Words<kWords> words = *static_cast<const Words<kWords>*>(address);
#pragma unroll
    for (int i = 0; i < kWords; ++i) words_[i] = words.at[i];
  }

  template <int kWords, class Word>
  __device__ static void store_words(void* address, Word word) {
    Words<kWords> words;
#pragma unroll
    for (int i = 0; i < kWords; ++i) words.at[i] = word(i);
    *static_cast<Words<kWords>*>(address) = words;
  }

  uint32_t words_[kCount];
};

template <int kCount>
__device__ void load_floats(const void* data, DataType type, int64_t offset, float (&values)[kCount]) {
  Elements<kCount> elements;
  elements.fetch(data, type, offset);
  elements.widen(type, values);
}

template <int kCount>
__device__ void store_floats(void* data, DataType type, int64_t offset, const float (&values)[kCount]) {
  Elements<kCount>::store(data, type, offset, values);
}

__device__ inline float load_float(const void* data, DataType type, int64_t offset) {
  float value[1];
  load_floats(data, type, offset, value);
  return value[0];
}

__device__ inline void store_float(void* data, DataType type, int64_t offset, float value) {
  store_floats<1>(data, type, offset, {value});
}

}  // namespace quern::cuda
