// Programmatic dependent launch: a kernel may start while the one before it still runs. Before
// sm_90 none does, and these do nothing.
#pragma once

#include <cstdint>

namespace mirgemm::ptx {

// Returns once earlier kernels have ended. Before it, a kernel may prefetch global memory into L2,
// and neither read nor write it.
__device__ inline void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The same, once these parameters are in the constant cache and these values have been worked out.
// Left to itself, ptxas waits first, and a short kernel then loses 0.2 us to them.
template <typename... Values>
__device__ inline void wait_for_earlier_kernels_with(const Values&... values) {
  constexpr int kLineWords = 16;
  uint32_t checksum = 0;
  const auto read_each_line = [&]<typename Value>(const Value& value) {
    constexpr int kWords = sizeof(Value) / sizeof(uint32_t);
    const auto* words = reinterpret_cast<const uint32_t*>(&value);
#pragma unroll
    for (int i = 0; i < kWords - 1; i += kLineWords) checksum ^= words[i];
    checksum ^= words[kWords - 1];
  };
  (read_each_line(values), ...);
  if (checksum == UINT32_MAX) __nanosleep(0);  // a use that does no harm
  wait_for_earlier_kernels();
}

// A call by any one thread counts for its whole block.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace mirgemm::ptx
