// The TMA operations that cuda::ptx lacks (sm_90).
#pragma once

#include <cuda.h>

#include <cstdint>

namespace mirgemm::ptx {

// Starts to copy one box of a 2-D tensor, which is the first thing that L2 will evict.
__device__ inline void load_box_once(void* destination, const CUtensorMap* map, uint32_t col,
                                     uint32_t row, uint64_t* barrier) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;\n"
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], policy; }" ::"r"(
          static_cast<uint32_t>(__cvta_generic_to_shared(destination))),
      "l"(map), "r"(col), "r"(row), "r"(static_cast<uint32_t>(__cvta_generic_to_shared(barrier)))
      : "memory");
}

// Brings a box into L2. That cannot make a later load stale.
__device__ inline void prefetch_box(const CUtensorMap* map, uint32_t col, uint32_t row) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(map), "r"(col),
               "r"(row));
}

__device__ inline void prefetch_tensor_map(const CUtensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

}  // namespace mirgemm::ptx
