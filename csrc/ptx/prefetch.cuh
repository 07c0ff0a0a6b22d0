// Prefetches, which a kernel may issue before the kernels that it depends on have ended.
#pragma once

namespace mirgemm::ptx {

__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace mirgemm::ptx
