// The entry point that all kernels have, and what the threads of a group do together.
#pragma once

#include <metal_stdlib>

using namespace metal;

#include "backends/metal/kernels/arguments.h"

#define QUERN_UNROLL _Pragma("clang loop unroll(full)")

// The emulator, for which `threadgroup` is a macro, can't read this attribute.
#ifndef QUERN_GROUP_MEMORY
#define QUERN_GROUP_MEMORY [[threadgroup(0)]]
#endif

// Groups are numbered row by row over a grid of two dimensions, whose last row may have some to spare.
#define QUERN_ENTRY(name, function, Arguments)                                                                       \
  kernel void name(constant quern::msl::Arguments& arguments [[buffer(0)]], constant uint& groups [[buffer(1)]],     \
                   threadgroup uint4* memory QUERN_GROUP_MEMORY, uint2 group [[threadgroup_position_in_grid]],       \
                   uint2 grid [[threadgroups_per_grid]], uint2 size [[threads_per_threadgroup]],                     \
                   uint lane [[thread_index_in_simdgroup]], uint simdgroup [[simdgroup_index_in_threadgroup]]) {     \
    const uint number = group.y * grid.x + group.x;                                                                  \
    if (number >= groups) return;                                                                                    \
    const quern::msl::Thread self = {reinterpret_cast<threadgroup float*>(memory), number, size.x, simdgroup, lane}; \
    quern::msl::function(arguments, self);                                                                           \
  }

#define QUERN_JOIN(name, suffix) name##_##suffix
#define QUERN_NAME(name, suffix) QUERN_JOIN(name, suffix)

// These define the kernels name_any and, in the library of a format such as X, name_X.
#define QUERN_KERNEL(name, Arguments) QUERN_ENTRY(name##_any, name, Arguments)
#define QUERN_FORMAT_KERNEL(name, Arguments) \
  QUERN_ENTRY(QUERN_NAME(name, QUERN_BLOCK), name<quern::QUERN_BLOCK>, Arguments)

namespace quern {
namespace msl {

struct Thread {
  threadgroup float* memory;
  uint group;
  uint threads;  // in the group, a multiple of kLanes
  uint simdgroup, lane;

  uint index() const { return simdgroup * kLanes + lane; }
  // Among all threads, and all simdgroups, of the grid.
  long item() const { return long(group) * threads + index(); }
  long simdgroup_item() const { return long(group) * (threads / kLanes) + simdgroup; }
};

// Gives the remainder, and leaves the quotient. Dividing 64 bits takes a GPU far longer than dividing 32.
inline long take(thread long& number, long size) {
  const long whole = number;
  number = ((whole | size) >> 32) == 0 ? long(uint(whole) / uint(size)) : whole / size;
  return whole - number * size;
}

inline threadgroup float4* fours_at(threadgroup float* floats) { return reinterpret_cast<threadgroup float4*>(floats); }

struct Sum {
  static float of_lanes(float value) { return simd_sum(value); }
  static float of_two(float a, float b) { return a + b; }
};

struct Highest {
  template <class T>
  static T of_lanes(T value) {
    return simd_max(value);
  }
  template <class T>
  static T of_two(T a, T b) {
    return max(a, b);
  }
};

// Over all threads of the group, in a fixed order. It takes kReductionBytes of the group's memory.
template <class Reduction, class T>
T reduce(Thread self, T value) {
  value = Reduction::of_lanes(value);
  if (self.threads == kLanes) return value;
  threadgroup T* parts = reinterpret_cast<threadgroup T*>(self.memory);
  if (self.lane == 0) parts[self.simdgroup] = value;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  value = parts[0];
  for (uint i = 1; i < self.threads / kLanes; ++i) value = Reduction::of_two(value, T(parts[i]));
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return value;
}

}  // namespace msl
}  // namespace quern
