// A thread works on a share of 16 elements: four runs of four. It has all of a share's loads in flight at once, and
// chooses by type and alignment once for all of them, so that one kernel serves any mix at the speed of memory.
#pragma once

#include "backends/cuda/elements.cuh"
#include "backends/cuda/launch.h"
#include "backends/cuda/primitives.cuh"
#include "backends/walk.h"
#include "quern/error.h"

namespace quern::cuda {

constexpr int kRunLength = 4;
constexpr int kShareRuns = 4;
constexpr int kShareLength = kShareRuns * kRunLength;

// Only the first `count` elements of a share exist at a tensor's edge. Where runs are neighbours, they are whole.
using Share = float[kShareLength];

// Where a tensor has a share's elements, counted from the first.
struct Operand {
  void* data = nullptr;
  DataType type = DataType::kF32;  // I16 is moved as if it were BF16, but never rounded
  bool is_packed = false;          // a run is one aligned load
  int64_t step = 0, run_step = 0;

  // Runs are neighbours along an axis with this stride.
  static Operand in_runs(const void* data, DataType type, bool is_packed, int64_t stride, int64_t run_step) {
    return {const_cast<void*>(data), type, is_packed, stride, run_step};
  }
  // All elements are far apart, so that neighbouring threads can have neighbours where runs wouldn't be aligned.
  static Operand spread(const void* data, DataType type, int64_t step) {
    return {const_cast<void*>(data), type, false, step, kRunLength * step};
  }
};

// Calls visit(run, address) for each run that exists.
template <class Element, class Run, class Visit>
__device__ __forceinline__ void for_each_run(const Operand& operand, int64_t offset, int count, Visit visit) {
  Element* address = static_cast<Element*>(operand.data) + offset;
#pragma unroll
  for (int run = 0; run < kShareRuns; ++run, address += operand.run_step) {
    if (run * kRunLength < count) visit(run, reinterpret_cast<Run*>(address));
  }
}

// Calls visit(i, address) for each element that exists.
template <class Element, class Visit>
__device__ __forceinline__ void for_each_element(const Operand& operand, int64_t offset, int count, Visit visit) {
  Element* address = static_cast<Element*>(operand.data) + offset;
#pragma unroll
  for (int i = 0; i < kShareLength; ++i) {
    if (i < count) visit(i, address);
    address += i % kRunLength == kRunLength - 1 ? operand.run_step - (kRunLength - 1) * operand.step : operand.step;
  }
}

__device__ inline float4 run_of(const Share& share, int run) {
  return {share[4 * run], share[4 * run + 1], share[4 * run + 2], share[4 * run + 3]};
}

__device__ inline void set_run(Share& share, int run, float4 values) {
  share[4 * run] = values.x;
  share[4 * run + 1] = values.y;
  share[4 * run + 2] = values.z;
  share[4 * run + 3] = values.w;
}

// Calls body(i) for each element, in a form that keeps the share in registers.
template <class Body>
__device__ __forceinline__ void over_share(Body body) {
#pragma unroll
  for (int i = 0; i < kShareLength; ++i) body(i);
}

// A share of 16-bit numbers, as memory has them.
using NarrowShare = uint2[kShareRuns];

__device__ __forceinline__ void widen_share(const NarrowShare& runs, DataType type, Share& share) {
  const auto widen = [&](DataType known) {
#pragma unroll
    for (int run = 0; run < kShareRuns; ++run) {
      const float2 low = widen_pair(runs[run].x, known), high = widen_pair(runs[run].y, known);
      set_run(share, run, {low.x, low.y, high.x, high.y});
    }
  };
  if (type == DataType::kF16) {
    widen(DataType::kF16);
  } else {
    widen(DataType::kBF16);
  }
}

__device__ __forceinline__ void narrow_share(const Share& share, DataType type, NarrowShare& runs) {
  const auto narrow = [&](auto pack) {
#pragma unroll
    for (int run = 0; run < kShareRuns; ++run) {
      const float4 values = run_of(share, run);
      runs[run] = {pack(values.x, values.y), pack(values.z, values.w)};
    }
  };
  if (type == DataType::kF16) {
    narrow([](float a, float b) { return narrow_pair(a, b, DataType::kF16); });
  } else if (type == DataType::kBF16) {
    narrow([](float a, float b) { return narrow_pair(a, b, DataType::kBF16); });
  } else {
    narrow([](float a, float b) { return __byte_perm(__float_as_uint(a), __float_as_uint(b), 0x7632); });
  }
}

// Elements that don't exist are 0.
__device__ __forceinline__ void load_share(const Operand& operand, int64_t offset, int count, Share& share) {
  if (operand.type == DataType::kF32) {
    over_share([&](int i) { share[i] = 0; });
    if (operand.is_packed) {
      for_each_run<float, float4>(operand, offset, count, [&](int run, float4* from) { set_run(share, run, *from); });
    } else {
      for_each_element<float>(operand, offset, count, [&](int i, const float* from) { share[i] = *from; });
    }
    return;
  }
  NarrowShare runs = {};
  if (operand.is_packed) {
    for_each_run<uint16_t, uint2>(operand, offset, count, [&](int run, uint2* from) { runs[run] = *from; });
  } else {
    uint32_t singles[kShareLength] = {};
    for_each_element<uint16_t>(operand, offset, count, [&](int i, const uint16_t* from) { singles[i] = *from; });
    const auto pair = [&](int i) { return __byte_perm(singles[i], singles[i + 1], 0x5410); };
#pragma unroll
    for (int run = 0; run < kShareRuns; ++run) runs[run] = {pair(4 * run), pair(4 * run + 2)};
  }
  widen_share(runs, operand.type, share);
}

__device__ __forceinline__ void store_share(const Operand& operand, int64_t offset, int count, const Share& share) {
  if (operand.type == DataType::kF32) {
    if (operand.is_packed) {
      for_each_run<float, float4>(operand, offset, count, [&](int run, float4* to) { *to = run_of(share, run); });
    } else {
      for_each_element<float>(operand, offset, count, [&](int i, float* to) { *to = share[i]; });
    }
    return;
  }
  NarrowShare runs;
  narrow_share(share, operand.type, runs);
  if (operand.is_packed) {
    for_each_run<uint16_t, uint2>(operand, offset, count, [&](int run, uint2* to) { *to = runs[run]; });
  } else {
    for_each_element<uint16_t>(operand, offset, count, [&](int i, uint16_t* to) {
      *to = (i % 4 < 2 ? runs[i / 4].x : runs[i / 4].y) >> i % 2 * 16;
    });
  }
}

// How many of first, first + distance and so on are below `end`, up to kMost.
template <int kMost>
__device__ int count_below(int64_t first, int64_t distance, int64_t end) {
  if (first + (kMost - 1) * distance < end) return kMost;
  int count = 0;
#pragma unroll 1
  for (; first < end; first += distance) ++count;
  return count;
}

// The elements of a share whose runs, or without runs whose elements, are at first, first + distance and so on.
__device__ inline int share_count(bool has_runs, int64_t first, int64_t distance, int64_t end) {
  return has_runs ? kRunLength * count_below<kShareRuns>(first, distance, end)
                  : count_below<kShareLength>(first, distance, end);
}

// The size of a grid whose blocks take `each` of some things.
inline unsigned blocks_for(int64_t things, int each) {
  const int64_t blocks = divide_up(things, each);
  if (blocks > INT32_MAX) throw Error("a tensor has more elements than the GPU's largest grid can take");
  return static_cast<unsigned>(blocks);
}

}  // namespace quern::cuda
