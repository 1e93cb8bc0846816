// Runs one threadgroup, with each of its threads as a fiber.
//
// A simdgroup runs as far as the next threadgroup barrier before another starts, and a lane as far as the next barrier
// or exchange. So the threads are as far apart as Metal allows, and a missing barrier shows in some order.
#pragma once

#include <cstdint>
#include <set>
#include <string>

namespace quern::metal {

using Uint2 = uint32_t __attribute__((vector_size(8)));
// As QUERN_ENTRY defines it.
using EntryPoint = void(const void* arguments, const uint32_t* groups, void* memory, Uint2 group, Uint2 grid,
                        Uint2 size, uint32_t lane, uint32_t simdgroup);

// For tests of the barriers themselves. A site is a file and a line.
struct BarrierWatch {
  std::set<std::string, std::less<>> met;
  std::string removed;  // threads run straight through this one
};

struct Threadgroup {
  EntryPoint* entry;
  const void* arguments;
  const uint32_t* groups;
  void* memory;
  Uint2 position, grid;
  uint32_t threads;
  uint64_t order;  // picks the order of its simdgroups and lanes
  BarrierWatch* watch;
};

// While one of these exists, its thread has a GPU's arithmetic, and a kernel's bad access is caught. Others wait.
class Emulation {
 public:
  Emulation();
  ~Emulation();
  Emulation(const Emulation&) = delete;
  Emulation& operator=(const Emulation&) = delete;

  // Throws if a thread touches unmapped memory, or misses a barrier or a collective.
  void run(const Threadgroup& group) const;
};

}  // namespace quern::metal
