// The TMA operations that cuda::ptx lacks (sm_90).
#pragma once

#include <cuda.h>

#include <cstdint>
#include <cuda/ptx>

namespace mirgemm::ptx {

// Where a box starts in a stack of matrices, as cuda::ptx takes it.
struct Corner {
  __device__ Corner(uint32_t col, uint32_t row, uint32_t matrix)
      : coordinates{static_cast<int32_t>(col), static_cast<int32_t>(row),
                    static_cast<int32_t>(matrix)} {}

  int32_t coordinates[3];
};

struct LoadMode {
  bool to_pair = false;  // to the same place in both blocks of a pair, and on both their barriers
  bool is_once = false;  // so that it is the first thing that L2 will evict
};

// Starts to copy one box. An ordinary copy has no cache hint at all: with `evict_normal`, lines
// that many SMs read are far slower.
template <LoadMode kMode>
__device__ inline void load_box(void* destination, const CUtensorMap* map, Corner corner,
                                uint64_t* barrier) {
  const auto [col, row, matrix] = corner.coordinates;
#define MIRGEMM_LOAD_BOX(modifiers, operands)                                                 \
  asm volatile(                                                                               \
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;\n"             \
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" modifiers \
      " [%0], [%1, {%2, %3, %4}], [%5]" operands                                              \
      "; }" ::"r"(static_cast<uint32_t>(__cvta_generic_to_shared(destination))),              \
      "l"(map), "r"(col), "r"(row), "r"(matrix),                                              \
      "r"(static_cast<uint32_t>(__cvta_generic_to_shared(barrier)))                           \
      : "memory")
  if constexpr (kMode.to_pair && kMode.is_once) {
    MIRGEMM_LOAD_BOX(".multicast::cluster.L2::cache_hint", ", 0b11, policy");
  } else if constexpr (kMode.to_pair) {
    MIRGEMM_LOAD_BOX(".multicast::cluster", ", 0b11");
  } else if constexpr (kMode.is_once) {
    MIRGEMM_LOAD_BOX(".L2::cache_hint", ", policy");
  } else {
    MIRGEMM_LOAD_BOX("", "");
  }
#undef MIRGEMM_LOAD_BOX
}

// Waits until TMA has read all but the last kPending batches that this thread gave it.
template <int kPending = 0>
__device__ inline void drain_stores() {
  cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<kPending>{});
}

// Brings a box into L2. That cannot make a later load stale.
__device__ inline void prefetch_box(const CUtensorMap* map, Corner corner) {
  const auto [col, row, matrix] = corner.coordinates;
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(map),
               "r"(col), "r"(row), "r"(matrix));
}

// The same for whole, aligned vectors.
__device__ inline void prefetch_bytes(const void* first, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes));
}

__device__ inline void prefetch_tensor_map(const CUtensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

}  // namespace mirgemm::ptx
