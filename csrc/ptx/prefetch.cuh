// Prefetches, which a kernel may issue before the kernels that it depends on have ended.
#pragma once

#include <cstdint>

namespace mirgemm::ptx {

__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Whole vectors, from an aligned address. Before sm_90 it does nothing.
__device__ inline void prefetch_bytes_to_l2([[maybe_unused]] const void* address,
                                            [[maybe_unused]] uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

}  // namespace mirgemm::ptx
