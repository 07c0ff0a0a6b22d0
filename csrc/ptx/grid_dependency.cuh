// Programmatic dependent launch (sm_90): a kernel may start while the one before it still runs.
#pragma once

namespace mirgemm::ptx {

// Returns once earlier kernels have ended. No global memory may be touched before it.
__device__ inline void wait_for_earlier_kernels() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

__device__ inline void let_next_kernel_start() {
  asm volatile("griddepcontrol.launch_dependents;");
}

}  // namespace mirgemm::ptx
