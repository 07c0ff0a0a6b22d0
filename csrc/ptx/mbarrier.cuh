// The mbarrier operations that cuda::ptx lacks (sm_90).
#pragma once

#include <cstdint>
#include <cuda/ptx>

namespace mirgemm::ptx {

__device__ inline void mbarrier_wait(uint64_t* barrier, uint32_t parity) {
  while (!cuda::ptx::mbarrier_try_wait_parity(barrier, parity)) {
  }
}

// The same, for data that other blocks of the cluster wrote.
__device__ inline void mbarrier_wait_for_peers(uint64_t* barrier, uint32_t parity) {
  namespace cp = cuda::ptx;
  while (!cp::mbarrier_try_wait_parity(cp::sem_acquire, cp::scope_cluster, barrier, parity)) {
  }
}

// Makes the current phase wait for `bytes` of TMA traffic too, without arriving.
__device__ inline void mbarrier_expect_bytes(uint64_t* barrier, uint32_t bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(
                   static_cast<uint32_t>(__cvta_generic_to_shared(barrier))),
               "r"(bytes)
               : "memory");
}

// Arrives at a barrier anywhere in the cluster. cuda::ptx offers this only with a cluster-wide
// release, a fence that a thread which has merely read does not need.
__device__ inline void mbarrier_arrive_at(uint32_t address) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address) : "memory");
}

}  // namespace mirgemm::ptx
