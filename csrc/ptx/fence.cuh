// One-sided memory fences for the whole device (sm_90). Each also covers the threads that its own
// meets at a barrier.
#pragma once

namespace mirgemm::ptx {

// Between writes, and the atomic that announces them.
__device__ inline void release_to_device() { asm volatile("fence.release.gpu;" ::: "memory"); }

// Between the load or atomic that saw such an announcement, and the reads. This one waits for
// nothing.
__device__ inline void acquire_from_device() { asm volatile("fence.acquire.gpu;" ::: "memory"); }

}  // namespace mirgemm::ptx
