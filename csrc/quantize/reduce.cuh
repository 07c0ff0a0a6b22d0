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

// Combines term i over each run of `lanes` lanes, a power of two from kTerms to a warp. A lane gets
// the result for i = lane % kTerms.
//
// While a lane has several terms, each step trades half of them for its partner's other half, so
// four terms take little more than one. Each is still combined in the order that one would be.
template <int kTerms, typename Combine>
__device__ inline float reduce_lanes(const float (&terms)[kTerms], uint32_t lanes,
                                     Combine combine) {
  float held[kTerms];
#pragma unroll
  for (int i = 0; i < kTerms; ++i) held[i] = terms[i];
#pragma unroll
  for (int distance = 1; distance < kTerms; distance *= 2) {
    const bool keeps_odd = (ptx::lane_index() & distance) != 0;
#pragma unroll
    for (int i = 0; i < kTerms / (2 * distance); ++i) {
      const float even = held[2 * i];
      const float odd = held[(2 * i) + 1];
      held[i] = combine(keeps_odd ? odd : even,
                        __shfl_xor_sync(ptx::kAllLanes, keeps_odd ? even : odd, distance));
    }
  }
#pragma unroll
  for (int distance = kTerms; distance < ptx::kWarpSize; distance *= 2) {
    if (distance >= lanes) break;
    held[0] = combine(held[0], __shfl_xor_sync(ptx::kAllLanes, held[0], distance));
  }
  return held[0];
}

template <int kTerms>
__device__ inline float lanes_max(const float (&magnitudes)[kTerms], uint32_t lanes) {
  return reduce_lanes(magnitudes, lanes, [](float a, float b) { return fmaxf(a, b); });
}

template <int kTerms>
__device__ inline float warp_sum(const float (&terms)[kTerms]) {
  return reduce_lanes(terms, ptx::kWarpSize, [](float a, float b) { return a + b; });
}

// A second call must follow a __syncthreads, as nothing else guards its shared memory.
__device__ inline float block_max(float magnitude) {
  __shared__ float of_warp[kMostTeamWarps];
  const uint32_t lane = ptx::lane_index();
  magnitude = warp_max(magnitude);
  if (lane == 0) of_warp[threadIdx.x / ptx::kWarpSize] = magnitude;
  __syncthreads();
  return warp_max(lane < blockDim.x / ptx::kWarpSize ? of_warp[lane] : 0);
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
    const float of_run = warp_sum(terms);
    if (lane < kTerms) runs_[(lane * warps) + (threadIdx.x / ptx::kWarpSize)] = of_run;
    __syncthreads();
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kTerms; ++i) {
      const uint32_t run = (i * ptx::kWarpSize) + lane;
      if (run < kTerms * warps) sum += runs_[run];
    }
    return warp_sum({sum});
  }

 private:
  float runs_[kTerms * kMostTeamWarps];
};

}  // namespace mirgemm::gpu
