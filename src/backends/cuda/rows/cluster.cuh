// How the blocks of a cluster reach each other. Only Hopper has clusters.
#pragma once

namespace quern::cuda {

// CuTe's version doesn't stop the compiler from moving memory accesses across it.
__device__ inline void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" : : : "memory"); }

// A block's shared memory exists once it has announced itself. Each thread that announces also waits.
__device__ inline void announce_block() { asm volatile("barrier.cluster.arrive.relaxed;"); }
__device__ inline void wait_for_blocks() { asm volatile("barrier.cluster.wait;" : : : "memory"); }

// The same place in the shared memory of another block of the cluster.
template <class T>
__device__ T* in_block(T* own, int block) {
  T* other;
  asm("mapa.u64 %0, %1, %2;" : "=l"(other) : "l"(own), "r"(block));
  return other;
}

}  // namespace quern::cuda
