// Reads and writes of the KV cache, whose layout cache_layout.h describes.
#pragma once

#include <cfloat>

#include "backends/cuda/attention/cache_layout.h"
#include "backends/cuda/copies.cuh"

namespace quern::cuda {

enum class HeadKind { kQuery, kKey, kValue };

// Where a run lies in a matrix.
struct RunPlace {
  int band, row, run;

  __device__ int position() const { return band * kBandRows + row; }
};

__device__ inline uint4 round_run(const float (&values)[kRunElements]) {
  return {round_pair(values[0], values[1]), round_pair(values[2], values[3]), round_pair(values[4], values[5]),
          round_pair(values[6], values[7])};
}

// A run as it was loaded. Whatever its type, halves() gives it as tensor cores take it. Run{} is zeros.
template <CacheType kType>
struct CachedRun {
  uint4 bits;

  __device__ uint4 halves() const { return bits; }
};

template <>
struct CachedRun<CacheType::kQ8_0> {
  static constexpr int kCodeBias = 128;

  uint2 codes;
  half scale;

  __device__ uint4 halves() const {
    const auto pair = [&](uint32_t word, uint32_t bytes) {
      // A byte under 0x64 spells 1024 more than itself.
      const half2 levels = as_half2(__byte_perm(word, 0x64, bytes)) - __float2half2_rn(1024 + kCodeBias);
      return as_bits(__hmul2_rn(levels, __half2half2(scale)));
    };
    return {pair(codes.x, 0x4140), pair(codes.x, 0x4342), pair(codes.y, 0x4140), pair(codes.y, 0x4342)};
  }
};

template <int kSize, CacheType kType = CacheType::kF16>
struct CacheLayout {
  using Run = CachedRun<kType>;
  static constexpr int kHeadSize = kSize;
  static constexpr int kRuns = kSize / kRunElements;
  static constexpr bool kIsHalves = kType == CacheType::kF16;
  static constexpr int kBandBytes = cache_band_bytes(kType, kSize);
  static constexpr int kMatrixBytes = kPageBands * kBandBytes;

  __device__ static std::byte* keys(void* cache, int kv_heads, int page, int kv_head) {
    return static_cast<std::byte*>(cache) + (static_cast<size_t>(page) * kv_heads + kv_head) * (2 * kMatrixBytes);
  }

  // From a place in the keys to the same place in this kind of matrix.
  __device__ static int offset_of(HeadKind kind) { return kind == HeadKind::kValue ? kMatrixBytes : 0; }

  // The run at the sum of two places, of which the second is a constant with a multiple of 4 runs. The load is issued
  // here, however much later its result is used.
  __device__ static Run load(const std::byte* matrix, RunPlace lane, RunPlace fixed, Reuse reuse) {
    Run run;
    const auto policy = static_cast<uint64_t>(reuse);
    if constexpr (!kIsHopper) {
      run = read(matrix, lane, fixed);
    } else if constexpr (kIsHalves) {
      asm volatile("ld.global.L2::cache_hint.v4.b32 {%0,%1,%2,%3}, [%4], %5;"
                   : "=r"(run.bits.x), "=r"(run.bits.y), "=r"(run.bits.z), "=r"(run.bits.w)
                   : "l"(run_at(matrix, lane, fixed)), "l"(policy));
    } else {
      uint16_t scale;
      asm volatile("ld.global.L2::cache_hint.v2.b32 {%0,%1}, [%2], %3;"
                   : "=r"(run.codes.x), "=r"(run.codes.y)
                   : "l"(run_at(matrix, lane, fixed)), "l"(policy));
      asm volatile("ld.global.L2::cache_hint.b16 %0, [%1], %2;"
                   : "=h"(scale)
                   : "l"(scale_at(matrix, lane, fixed)), "l"(policy));
      run.scale = __ushort_as_half(scale);
    }
    return run;
  }

  // The same with plain loads, which reach shared memory too.
  __device__ static Run read(const std::byte* matrix, RunPlace lane, RunPlace fixed) {
    if constexpr (kIsHalves) {
      return {*reinterpret_cast<const uint4*>(run_at(matrix, lane, fixed))};
    } else {
      return {*reinterpret_cast<const uint2*>(run_at(matrix, lane, fixed)),
              *reinterpret_cast<const half*>(scale_at(matrix, lane, fixed))};
    }
  }

  // Stores 2 or 8 neighbours of a position's row, unless `matrix` is null. All lanes call this, and those that have the
  // parts of a block of 32 are neighbours too.
  template <int kCount>
  __device__ static void store(std::byte* matrix, int position, int element, const float (&values)[kCount]) {
    const RunPlace place{position % kPageTokens / kBandRows, position % kBandRows, element / kRunElements};
    half scale;
    const auto stored = encode(values, scale);
    if (matrix == nullptr) return;
    if (!kIsHalves && element % kScaledElements == 0) *reinterpret_cast<half*>(matrix + scale_offset(place)) = scale;
    reinterpret_cast<Stored<kCount>*>(matrix + run_offset(place))[element % kRunElements / kCount] = stored;
  }

  // The same for a row on its own.
  template <int kCount>
  __device__ static void store(Run* row, int element, const float (&values)[kCount]) {
    Run& run = row[element / kRunElements];
    half scale;
    reinterpret_cast<Stored<kCount>*>(&run)[element % kRunElements / kCount] = encode(values, scale);
    if constexpr (!kIsHalves) {
      if (element % kRunElements == 0) run.scale = scale;
    }
  }

 private:
  static constexpr int kElementBytes = kIsHalves ? 2 : 1;

  template <int kCount>
  struct alignas(kCount* kElementBytes) Stored {
    std::conditional_t<kIsHalves, half, uint8_t> at[kCount];
  };

  template <int kCount>
  __device__ static Stored<kCount> encode(const float (&values)[kCount], half& rounded_scale) {
    Stored<kCount> stored;
    if constexpr (kIsHalves) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) stored.at[i] = __float2half_rn(values[i]);
    } else {
      float largest = 0;
#pragma unroll
      for (int i = 0; i < kCount; ++i) largest = isnan(values[i]) ? INFINITY : fmaxf(largest, fabsf(values[i]));
      const float scale = lanes_max<kScaledElements / kCount>(largest) / 127;
      const float inverse = scale >= FLT_MIN ? 1 / scale : 0;
#pragma unroll
      for (int i = 0; i < kCount; ++i) stored.at[i] = __float2int_rz(roundf(values[i] * inverse)) + Run::kCodeBias;
      rounded_scale = __float2half_rn(scale);
    }
    return stored;
  }

  // The constant is added last, so that it becomes part of an instruction and takes no register.
  __device__ static const std::byte* run_at(const std::byte* matrix, RunPlace lane, RunPlace fixed) {
    return matrix + run_offset(lane) + run_offset(fixed);
  }
  __device__ static const std::byte* scale_at(const std::byte* matrix, RunPlace lane, RunPlace fixed) {
    return matrix + scale_offset(lane) + (scale_offset(fixed) - scale_offset({}));
  }

  __device__ static int run_offset(RunPlace place) {
    return place.band * kBandBytes + (place.run * kBandRows + place.row) * (kRunElements * kElementBytes);
  }
  __device__ static int scale_offset(RunPlace place) {
    const int block = place.row * (kSize / kScaledElements) + (place.run >> 2);
    return place.band * kBandBytes + kBandRows * kSize + block * static_cast<int>(sizeof(half));
  }
};

}  // namespace quern::cuda
