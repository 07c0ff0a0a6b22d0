// The shared memory of other blocks in a cluster (sm_90).
#pragma once

#include <cstdint>

#include "ptx/convert.cuh"

namespace mirgemm::ptx {

// Where block `rank` of the cluster has its copy of a shared-memory object.
__device__ inline uint32_t cluster_address(const void* object, uint32_t rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(object))), "r"(rank));
  return address;
}

// Block `rank`'s copy of a value.
__device__ inline float read_from_peer(uint32_t rank, const float* value) {
  float copy;
  asm volatile("ld.shared::cluster.f32 %0, [%1];"
               : "=f"(copy)
               : "r"(cluster_address(value, rank))
               : "memory");
  return copy;
}

// Writes to block `rank`'s copy of `destination`, and counts the bytes on its copy of `barrier`.
__device__ inline void send_to_peer(uint32_t rank, float4* destination, float4 value,
                                    uint64_t* barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(cluster_address(destination, rank)),
      "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(cluster_address(barrier, rank))
      : "memory");
}

// The same for one word, on a barrier that expects this as its one arrival.
__device__ inline void post_to_peer(uint32_t rank, uint32_t* destination, uint32_t value,
                                    uint64_t* barrier) {
  asm volatile(
      "mbarrier.arrive.expect_tx.relaxed.cluster.shared::cluster.b64 _, [%2], 4;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(
          cluster_address(destination, rank)),
      "r"(value), "r"(cluster_address(barrier, rank))
      : "memory");
}

// And for an aligned object of four words.
template <typename Vector>
  requires(sizeof(Vector) == sizeof(float4))
__device__ inline void post_to_peer(uint32_t rank, Vector* destination, const Vector& value,
                                    uint64_t* barrier) {
  asm volatile("mbarrier.arrive.expect_tx.relaxed.cluster.shared::cluster.b64 _, [%0], 16;" ::"r"(
                   cluster_address(barrier, rank))
               : "memory");
  send_to_peer(rank, reinterpret_cast<float4*>(destination), bit_cast<float4>(value), barrier);
}

}  // namespace mirgemm::ptx
