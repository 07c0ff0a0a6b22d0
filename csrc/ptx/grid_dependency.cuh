// Programmatic dependent launch: a kernel may start while the one before it still runs. Before
// sm_90 none does, and these do nothing.
#pragma once

namespace mirgemm::ptx {

// Returns once earlier kernels have ended. Before it, a kernel may prefetch global memory into L2,
// and neither read nor write it.
__device__ inline void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// A call by any one thread counts for its whole block.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace mirgemm::ptx
