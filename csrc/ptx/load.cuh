// Loads with more control than C++ gives (sm_80).
#pragma once

#include <cstdint>

namespace mirgemm::ptx {

// In global memory. This is one instruction, where the compiler would take several for each row.
__device__ inline const void* row_address(const void* first, uint32_t row, uint32_t pitch) {
  asm volatile("mad.wide.u32 %0, %1, %2, %0;" : "+l"(first) : "r"(row), "r"(pitch));
  __builtin_assume(__isGlobal(first));
  return first;
}

// Sixteen bytes that are read once, kept out of L1 so that they do not evict what is reused.
__device__ inline uint4 load_streaming(const void* source) {
  uint4 value;
  asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(source));
  return value;
}

// Two bytes of shared memory, in the low half of a register.
__device__ inline uint32_t load_shared_pair(const void* source) {
  uint32_t pair;
  asm volatile("ld.shared.u16 %0, [%1];"
               : "=r"(pair)
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(source)))
               : "memory");
  return pair;
}

// Starts to fill 16 bytes of shared memory with the first `bytes` of `source`, and then zeros.
__device__ inline void cp_async_bytes(void* destination, const void* source, uint32_t bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(
                   static_cast<uint32_t>(__cvta_generic_to_shared(destination))),
               "l"(source), "r"(bytes)
               : "memory");
}

__device__ inline void cp_async(void* destination, const void* source, bool exists) {
  cp_async_bytes(destination, source, exists ? 16 : 0);
}

// As cp_async, for 4 bytes.
__device__ inline void cp_async_word(void* destination, const void* source, bool exists) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2;" ::"r"(
                   static_cast<uint32_t>(__cvta_generic_to_shared(destination))),
               "l"(source), "r"(exists ? 4 : 0)
               : "memory");
}

// This thread arrives at the barrier once its copies so far have.
__device__ inline void cp_async_arrive(uint64_t* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(
                   static_cast<uint32_t>(__cvta_generic_to_shared(barrier)))
               : "memory");
}

__device__ inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's committed groups are unfinished.
template <int kPending>
__device__ inline void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace mirgemm::ptx
