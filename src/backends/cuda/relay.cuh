// How the stages of the decode kernel hand on their results without a grid barrier.
//
// The low byte of each float names the stage that wrote it, and a reader polls the data itself. That takes one trip
// to L2, where a barrier takes three, and a warp waits only for the values that it reads. Each word vouches for
// itself, so no fence is needed. Readers clear the byte, which disturbs a value by under 2^-15, on its way to being
// rounded to f16. So results don't depend on the tags, and other kernels get the same bits by clearing it too.
//
// Stages take turns over three buffers. By the time that stage s + 2 can write, every result of stage s has been
// read, so nobody still waits for the input of stage s that it overwrites. That needs every block that reads an
// input to write a result that is awaited.
#pragma once

#include "backends/cuda/primitives.cuh"

namespace quern::cuda {

struct Relay {
  static constexpr uint32_t kTagMask = 0xff;

  float* data;
  int stride;     // between tokens
  uint32_t tag;   // never 0, which is what cleared buffers hold
  uint32_t mask;  // 0 for plain floats, which an earlier kernel wrote or a later one reads

  __device__ float* at(int token, int column) const { return data + token * stride + column; }

  __device__ float untagged(float value) const { return __uint_as_float(__float_as_uint(value) & ~mask); }
  __device__ float4 untagged(float4 v) const { return {untagged(v.x), untagged(v.y), untagged(v.z), untagged(v.w)}; }

  __device__ float tagged(float value) const {
    return __uint_as_float((__float_as_uint(value) & ~mask) | (tag & mask));
  }

  __device__ void send(int token, int column, float value) const {
    asm volatile("st.relaxed.gpu.global.f32 [%0], %1;" : : "l"(at(token, column)), "f"(tagged(value)));
  }
  __device__ void send(int token, int column, float2 v) const {
    asm volatile("st.relaxed.gpu.global.v2.f32 [%0], {%1,%2};"
                 :
                 : "l"(at(token, column)), "f"(tagged(v.x)), "f"(tagged(v.y)));
  }
  __device__ void send(int token, int column, float4 v) const {
    asm volatile("st.relaxed.gpu.global.v4.f32 [%0], {%1,%2,%3,%4};"
                 :
                 : "l"(at(token, column)), "f"(tagged(v.x)), "f"(tagged(v.y)), "f"(tagged(v.z)), "f"(tagged(v.w)));
  }

  // These give whatever is there now.
  __device__ static float peek(const float* address) {
    float value;
    asm volatile("ld.relaxed.gpu.global.f32 %0, [%1];" : "=f"(value) : "l"(address));
    return value;
  }
  __device__ static void peek_four_if(bool is_wanted, const float* address, float4& v) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.relaxed.gpu.global.v4.f32 {%0,%1,%2,%3}, [%4];}"
                 : "+f"(v.x), "+f"(v.y), "+f"(v.z), "+f"(v.w)
                 : "l"(address), "r"(static_cast<int>(is_wanted)));
  }
  __device__ static float4 peek_four(const float* address) {
    float4 values{};
    peek_four_if(true, address, values);
    return values;
  }

  // Not 0 if a value isn't this stage's yet.
  __device__ uint32_t staleness(float value) const { return (__float_as_uint(value) ^ tag) & mask; }
  __device__ uint32_t staleness(float4 v) const {
    return staleness(v.x) | staleness(v.y) | staleness(v.z) | staleness(v.w);
  }

  // Repeats attempt(fresh) until all that the warp's lanes passed through fresh() was this stage's. That clears
  // the tags.
  template <class Attempt>
  __device__ void await(Attempt attempt) const {
    uint32_t stale;
    do {
      stale = 0;
      attempt([&](auto values) { return stale |= staleness(values), untagged(values); });
    } while (__any_sync(kAllLanes, stale));
  }
};

}  // namespace quern::cuda
