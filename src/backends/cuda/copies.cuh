// Copies to shared memory that go on in the background, and the barriers that they arrive at.
#pragma once

#include "backends/cuda/primitives.cuh"

namespace quern::cuda {

// It is in shared memory, and starts a new phase each time that `arrivals` have come.
class Barrier {
 public:
  __device__ void init(uint32_t arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" : : "r"(address()), "r"(arrivals));
  }

  __device__ void arrive() const { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" : : "r"(address()) : "memory"); }

  __device__ void wait(uint32_t parity) const {
#define QUERN_WAIT(test)                                                                                \
  asm volatile("{.reg .pred p; again: mbarrier." test ".parity.shared.b64 p, [%0], %1; @!p bra again;}" \
               :                                                                                        \
               : "r"(address()), "r"(parity)                                                            \
               : "memory")
    if constexpr (kIsHopper) {
      QUERN_WAIT("try_wait");
    } else {
      QUERN_WAIT("test_wait");
    }
#undef QUERN_WAIT
  }

  [[nodiscard]] __device__ uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// Comes between a thread's writes to shared memory and the barrier after which bulk copies or wgmma use it.
__device__ inline void fence_for_hardware() {
  if constexpr (kIsHopper) asm volatile("fence.proxy.async.shared::cta;" : : : "memory");
}

// L2 eviction policies, as CuTe's CacheHintSm90 encodes them. The portable form ignores them.
enum class Reuse : uint64_t { kNormal = 0x1000000000000000, kNone = 0x12F0000000000000 };

// Its addresses and size are multiples of 16.
struct Copy {
  void* to;
  const void* from;
  uint32_t bytes;
};

namespace detail {

__device__ inline bool is_elected() {
  uint32_t is_elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(is_elected));
  return is_elected != 0;
}

__device__ inline void arrive_and_expect(const Barrier& barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" : : "r"(barrier.address()), "r"(bytes) : "memory");
}

__device__ inline void copy_in_bulk(Copy copy, const Barrier& filled, Reuse reuse) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
      :
      : "r"(shared_address(copy.to)), "l"(copy.from), "r"(copy.bytes), "r"(filled.address()),
        "l"(static_cast<uint64_t>(reuse))
      : "memory");
}

__device__ inline void copy_by_lanes(uint32_t to, const void* from, uint32_t bytes) {
#pragma unroll 4
  for (uint32_t at = 16 * lane_index(); at < bytes; at += 16 * kWarpSize) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                 :
                 : "r"(to + at), "l"(static_cast<const std::byte*>(from) + at)
                 : "memory");
  }
}

// Each lane holds the phase open until its copies have landed.
__device__ inline void arrive_after_lanes(const Barrier& filled) {
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" : : "r"(filled.address()) : "memory");
  __syncwarp();
  if (lane_index() == 0) filled.arrive();
}

}  // namespace detail

// A whole warp calls either of these, which is one arrival at `filled`. Here all lanes name the same copy.
__device__ inline void start_copy(Copy copy, const Barrier& filled, Reuse reuse = Reuse::kNormal) {
  __syncwarp();
  if constexpr (kIsHopper) {
    if (detail::is_elected()) detail::arrive_and_expect(filled, copy.bytes), detail::copy_in_bulk(copy, filled, reuse);
  } else {
    detail::copy_by_lanes(shared_address(copy.to), copy.from, copy.bytes);
    detail::arrive_after_lanes(filled);
  }
}

// Here the first `count` lanes name one each.
__device__ inline void start_copies(int count, Copy copy, const Barrier& filled, Reuse reuse = Reuse::kNormal) {
  if constexpr (kIsHopper) {
    const uint32_t bytes = __reduce_add_sync(kAllLanes, lane_index() < count ? copy.bytes : 0);
    if (lane_index() == 0) detail::arrive_and_expect(filled, bytes);
    if (lane_index() < count) detail::copy_in_bulk(copy, filled, reuse);
  } else {
#pragma unroll 1
    for (int lane = 0; lane < count; ++lane) {
      const auto theirs = [&](auto value) { return __shfl_sync(kAllLanes, value, lane); };
      detail::copy_by_lanes(theirs(shared_address(copy.to)),
                            // NOLINTNEXTLINE(performance-no-int-to-ptr): lanes can exchange only numbers
                            reinterpret_cast<const void*>(theirs(reinterpret_cast<uintptr_t>(copy.from))),
                            theirs(copy.bytes));
    }
    detail::arrive_after_lanes(filled);
  }
}

// A warp that has started copies calls this before it ends.
__device__ inline void finish_copies() {
  if constexpr (!kIsHopper) asm volatile("cp.async.wait_all;" : : : "memory");
}

__device__ inline void prefetch_to_l2(const void* from, uint32_t bytes) {
  if constexpr (kIsHopper) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" : : "l"(from), "r"(bytes));
  } else {
    for (uint32_t at = 0; at < bytes; at += 128) prefetch_line(static_cast<const std::byte*>(from) + at);
  }
}

}  // namespace quern::cuda
