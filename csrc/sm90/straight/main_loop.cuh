// The consumers' K loop, with x as wgmma's 64-row operand.
//
// FP8 tensor cores keep only about 14 bits of a sum. So each K step starts from zero, and is then
// promoted: added to fp32 sums, times its block scales. While one warpgroup promotes, the other has
// the tensor cores, and promotion alone takes nearly all of that time. Everything else (barriers,
// scales, addresses) therefore happens while the warpgroup's own wgmmas run.
#pragma once

#include "sm90/stage_reader.cuh"
#include "sm90/straight/slab_reader.cuh"

namespace mirgemm::sm90::straight {

template <typename C>
class MainLoop {
 public:
  using Sums = float[C::kSums];  // laid out as ptx::wgmma's

  __device__ MainLoop(const Params& params, SharedMemory<C>& shared, uint32_t warp)
      : params_(params), slabs_(params, shared, warp), stages_(params, shared, warp) {}

  // Adds the next tile's products to `sums`.
  __device__ void run(Sums& sums) {
    if constexpr (C::kScalesInLoop) slabs_.start_tile();
#pragma unroll 1
    for (uint32_t index = 0; index < params_.split.steps(); ++index) step(sums, index);
  }

  // Passes over a tile that has no rows for this warpgroup, and leaves the tensor cores to the
  // other.
  __device__ void skip() {
    if constexpr (C::kScalesInLoop) slabs_.start_tile();
#pragma unroll 1
    for (uint32_t index = 0; index < params_.split.steps(); ++index) {
      if constexpr (C::kScalesInLoop) slabs_.next(index);
      __syncwarp();
      stages_.release(stages_.slot());
      stages_.move_to_next();
    }
  }

 private:
  using Partials = float[C::kRoundCols / 2];

  __device__ void step(Sums& sums, uint32_t index) {
    const uint32_t slot = stages_.slot();
    Factors<C> factors;
#pragma unroll
    for (int round = 0; round < C::kRounds; ++round) {
      const bool is_last = round == C::kRounds - 1;
      Partials partials;
      multiply(partials, round);
      if constexpr (C::kScalesInLoop) {
        if (round == 0) factors = slabs_.next(index);
      }
      if (is_last) stages_.move_to_next();
      ptx::wgmma_wait(partials);
      if (is_last) stages_.release(slot);
      promote(sums, partials, factors, round);
    }
  }

  __device__ void multiply(Partials& partials, int round) const {
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < C::kTileK; k += ptx::kWgmmaRowBytes) {
      ptx::wgmma<C::kRoundCols, C::kXType, C::kWType>(
          partials, stages_.x().moved(k), stages_.w().moved(round * C::kRoundCols * C::kTileK + k),
          k > 0);
    }
    ptx::wgmma_commit();
  }

  __device__ static void promote(Sums& sums, const Partials& partials, const Factors<C>& factors,
                                 int round) {
#pragma unroll
    for (int i = 0; i < C::kRoundCols / 2; ++i) {
      const int index = round * (C::kRoundCols / 2) + i;
      if constexpr (C::kScalesInLoop) {
        sums[index] += partials[i] * factors.values[index * 2 / C::kSegmentRows][i / 2 % 2];
      } else {
        sums[index] += partials[i];
      }
    }
  }

  const Params& params_;
  SlabReader<C> slabs_;
  StageReader<C> stages_;
};

}  // namespace mirgemm::sm90::straight
