// The largest of one magnitude from each block of a cluster. Only sm_90 has clusters.
//
// Each block writes its own into every block's shared memory, and counts it on an mbarrier there.
// That is one trip between SMs, without the memory fence of a cluster barrier. No block ends before
// all writes to it have arrived.
#pragma once

#include "core/device.h"
#include "ptx/cluster.cuh"
#include "ptx/mbarrier.cuh"
#include "quantize/reduce.cuh"

namespace mirgemm::gpu {

// In shared memory. All threads of the cluster call each function once.
class ClusterMax {
 public:
  // Returns when every block's barrier is ready.
  __device__ void set_up([[maybe_unused]] uint32_t blocks) {
#if __CUDA_ARCH__ >= 900
    namespace cp = cuda::ptx;
    if (threadIdx.x == 0) {
      cp::mbarrier_init(&full_, blocks);
      cp::fence_mbarrier_init(cp::sem_release, cp::scope_cluster);
    }
    __syncwarp();
    cp::barrier_cluster_arrive(cp::sem_relaxed);
    cp::barrier_cluster_wait();
#endif
  }

  __device__ float of(float of_block, [[maybe_unused]] uint32_t rank,
                      [[maybe_unused]] uint32_t blocks) {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x < blocks) {
      ptx::post_to_peer(threadIdx.x, &bits_[rank], __float_as_uint(of_block), &full_);
    }
    ptx::mbarrier_wait_for_peers(&full_, /*parity=*/0);
    const uint32_t lane = ptx::lane_index();
    return warp_max(lane < blocks ? __uint_as_float(bits_[lane]) : 0);
#else
    return of_block;
#endif
  }

 private:
  uint64_t full_;
  uint32_t bits_[kLargestCluster];
};

}  // namespace mirgemm::gpu
