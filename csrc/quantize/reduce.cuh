// Maxima and sums over the threads that hold a group of values. Blocks are whole warps.
#pragma once

#include "ptx/warp.cuh"
#include "quantize/teams.h"

namespace mirgemm::gpu {

inline constexpr int kMostTeamWarps = kMostTeamThreads / ptx::kWarpSize;

// Of magnitudes, which order as their bits do.
__device__ inline float warp_max(float magnitude) {
  return __uint_as_float(__reduce_max_sync(ptx::kAllLanes, __float_as_uint(magnitude)));
}

// Within each run of `lanes` lanes, a power of two up to a warp.
__device__ inline float lanes_max(float magnitude, uint32_t lanes) {
  if (lanes == ptx::kWarpSize) return warp_max(magnitude);
#pragma unroll
  for (uint32_t distance = 1; distance < ptx::kWarpSize / 2; distance *= 2) {
    if (distance < lanes) {
      magnitude = fmaxf(magnitude, __shfl_xor_sync(ptx::kAllLanes, magnitude, distance));
    }
  }
  return magnitude;
}

// A kernel may call this once, as nothing guards its shared memory afterwards.
__device__ inline float block_max(float magnitude) {
  __shared__ float of_warp[kMostTeamWarps];
  const uint32_t lane = ptx::lane_index();
  magnitude = warp_max(magnitude);
  if (lane == 0) of_warp[threadIdx.x / ptx::kWarpSize] = magnitude;
  __syncthreads();
  return warp_max(lane < blockDim.x / ptx::kWarpSize ? of_warp[lane] : 0);
}

__device__ inline float warp_sum(float term) {
#pragma unroll
  for (int distance = 1; distance < ptx::kWarpSize; distance *= 2) {
    term += __shfl_xor_sync(ptx::kAllLanes, term, distance);
  }
  return term;
}

// Shared memory for one sum over a block.
template <int kTerms>
class BlockSum {
 public:
  // Thread t has terms t, t + blockDim.x, and so on. Each run of 32 is added up first, so the bits
  // do not depend on how many threads share a row, and therefore not on the number of rows.
  __device__ float of(const float (&terms)[kTerms]) {
    const uint32_t lane = ptx::lane_index();
    const uint32_t warps = blockDim.x / ptx::kWarpSize;
#pragma unroll
    for (int i = 0; i < kTerms; ++i) {
      const float run = warp_sum(terms[i]);
      if (lane == 0) runs_[(i * warps) + (threadIdx.x / ptx::kWarpSize)] = run;
    }
    __syncthreads();
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kTerms; ++i) {
      const uint32_t run = (i * ptx::kWarpSize) + lane;
      if (run < kTerms * warps) sum += runs_[run];
    }
    return warp_sum(sum);
  }

 private:
  float runs_[kTerms * kMostTeamWarps];
};

}  // namespace mirgemm::gpu
