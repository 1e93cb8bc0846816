// What lets one header compile as C++, as CUDA and as Metal.
//
// Such a header keeps to what Metal has: C++14 with `if constexpr`, and no derived classes, lambdas, doubles, static
// variables in functions or standard library. scripts/lint_metal.py checks that.
#pragma once

#ifdef __METAL_VERSION__
#include <metal_stdlib>

#define QUERN_PORTABLE inline
// For a constant outside a function.
#define QUERN_CONSTANT constant constexpr
// For a reference to a thread's own variable.
#define QUERN_THREAD thread
// Defines name(), which gives an array of the values.
#define QUERN_TABLE(Type, name, ...)             \
  constant Type name##_values[] = {__VA_ARGS__}; \
  inline constant Type* name() { return name##_values; }

#else
#include <cstdint>

#ifdef __CUDACC__
#define QUERN_PORTABLE __host__ __device__ inline
#else
#define QUERN_PORTABLE inline
#endif
#define QUERN_CONSTANT constexpr
#define QUERN_THREAD
#define QUERN_TABLE(Type, name, ...)                             \
  QUERN_PORTABLE const Type* name() {                            \
    alignas(16) static constexpr Type kValues[] = {__VA_ARGS__}; \
    return kValues;                                              \
  }
#endif
