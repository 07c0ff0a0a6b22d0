// One-sided memory fences for the whole device. Each also covers the threads that its own meets at
// a barrier. The first two are for sm_90.
#pragma once

#include <cstdint>

namespace mirgemm::ptx {

// Between writes, and the atomic that announces them.
__device__ inline void release_to_device() { asm volatile("fence.release.gpu;" ::: "memory"); }

// Between the load or atomic that saw such an announcement, and the reads. This one waits for
// nothing.
__device__ inline void acquire_from_device() { asm volatile("fence.acquire.gpu;" ::: "memory"); }

// The same two, each with its access to a counter.
__device__ inline void increment_release(uint32_t* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

__device__ inline uint32_t load_acquire(const uint32_t* counter) {
  uint32_t count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

}  // namespace mirgemm::ptx
