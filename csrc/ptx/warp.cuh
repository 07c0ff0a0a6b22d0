// Warp identity, barriers among warps, and the warpgroup register pool.
#pragma once

#include <cstdint>

namespace mirgemm::ptx {

inline constexpr int kWarpSize = 32;
inline constexpr uint32_t kAllLanes = 0xFFFFFFFF;

__device__ inline uint32_t lane_index() { return threadIdx.x % kWarpSize; }

// Returns `value`. ptxas cannot see through the shuffle, so it keeps the result in a register,
// where it would otherwise save that register and work the value out anew at each use.
__device__ inline uint32_t pinned(uint32_t value) {
  return __shfl_sync(kAllLanes, value, lane_index());
}

// The same for a value that all lanes agree on, which can then live in a uniform register.
__device__ inline uint32_t uniform(uint32_t value) { return __shfl_sync(kAllLanes, value, 0); }

// Returns `value`, which the compiler has to work out here, and not just before its use.
__device__ inline uint32_t settled(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Combines the values of this lane and all before it.
template <typename Combine>
__device__ inline uint32_t scan_lanes(uint32_t value, Combine combine) {
#pragma unroll
  for (uint32_t distance = 1; distance < kWarpSize; distance *= 2) {
    const uint32_t before = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value = combine(value, before);
  }
  return value;
}

// A branch that is never taken. ptxas cannot tell that, and moves no instruction across it.
__device__ inline void end_basic_block(uint32_t nonzero) {
  asm volatile(
      "{ .reg .pred p; setp.eq.u32 p, %0, 0; @!p bra.uni done; again: nanosleep.u32 0; bra.uni "
      "again; done: }" ::"r"(nonzero)
      : "memory");
}

// Returns `array`, which must have an element to spare. Neither compiler can tell where the result
// points, so the array stays out of the registers.
__device__ inline float* in_local_memory(float* array) {
  array += pinned(lane_index()) / kWarpSize;
  asm volatile("" ::"l"(array) : "memory");
  return array;
}

__device__ inline uint32_t warp_index() { return uniform(threadIdx.x / kWarpSize); }

// True in one lane of a converged warp, and always in the same one (sm_90). Unlike a test of the
// lane index, it lets the compiler issue TMA instructions without a loop over the active lanes.
__device__ inline bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

// __syncthreads for warps that each call it from code of their own.
template <int kThreads>
__device__ inline void sync_block() {
  asm volatile("barrier.sync 0, %0;" ::"n"(kThreads) : "memory");
}

// __syncthreads for the four warps that pass the same `group`.
__device__ inline void sync_warpgroup(uint32_t group) {
  asm volatile("bar.sync %0, 128;" ::"r"(group + 1) : "memory");
}

// The same, and says whether any of their threads passes true.
__device__ inline bool any_in_warpgroup(uint32_t group, bool own) {
  uint32_t any;
  asm volatile(
      "{ .reg .pred own, any; setp.ne.u32 own, %2, 0; bar.red.or.pred any, %1, 128, own;\n"
      "selp.b32 %0, 1, 0, any; }"
      : "=r"(any)
      : "r"(group + 1), "r"(uint32_t{own})
      : "memory");
  return uniform(any) != 0;
}

// Named barriers 1 to 3 are sync_warpgroup's. With the next two, warpgroups 0 and 1 can make each
// other wait.
inline constexpr uint32_t kFirstPairBarrier = 4;

__device__ inline void wait_for_other_warpgroup(uint32_t own_group) {
  asm volatile("bar.sync %0, 256;" ::"r"(kFirstPairBarrier + own_group) : "memory");
}

__device__ inline void signal_warpgroup(uint32_t other_group) {
  asm volatile("bar.arrive %0, 256;" ::"r"(kFirstPairBarrier + other_group) : "memory");
}

// __syncthreads for the kThreads of all consumer warpgroups.
template <int kThreads>
__device__ inline void sync_consumers() {
  asm volatile("bar.sync %0, %1;" ::"n"(kFirstPairBarrier + 2), "n"(kThreads) : "memory");
}

// A Hopper SM has 64 barriers, and a block gets as many as its highest number needs. So at most
// four blocks of such a kernel share an SM, or three with a product, whatever else they leave room
// for.
__device__ inline void claim_all_barriers([[maybe_unused]] uint32_t nonzero) {
#if __CUDA_ARCH__ == 900
  if (nonzero == 0) asm volatile("bar.sync 15;");
#endif
}

template <int kRegisters>
__device__ inline void shrink_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void grow_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace mirgemm::ptx
