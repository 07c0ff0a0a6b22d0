// The consumers' K loop.
//
// FP8 tensor cores keep only about 14 bits of a sum. So each K step starts from zero, and is then
// promoted: added to fp32 sums, times its block scales. While one warpgroup promotes, the other has
// the tensor cores, and promotion alone takes nearly all of that time. Everything else (barriers,
// scales, addresses) therefore happens while the warpgroup's own wgmmas run.
#pragma once

#include "ptx/wgmma.cuh"
#include "sm90/block.cuh"
#include "sm90/slab_reader.cuh"

namespace mirgemm::sm90 {

template <typename C>
class MainLoop {
 public:
  using Sums = float[C::kTileN / 2];  // laid out as ptx::wgmma's

  // From here on the current stage is always full, as each step waits for the next one's.
  __device__ MainLoop(const Params& params, SharedMemory<C>& shared, uint32_t warp)
      : params_(params),
        stages_(shared.stage_ring),
        slabs_(params, shared, warp),
        x_(shared.stages[0].x + warp / 4 * kWarpgroupRows * C::kTileK),
        w_(shared.stages[0].w),
        first_empty_(barrier_to_signal(params, shared)) {
    stages_.wait_until_full();
  }

  // Adds the next tile's products to `sums`.
  __device__ void run(Sums& sums) {
    if constexpr (C::kScalesInLoop) slabs_.start_tile();
#pragma unroll kUnroll
    for (uint32_t index = 0; index < params_.k_steps; ++index) step(sums, index);
  }

 private:
  static constexpr int kWarpgroupRows = 64;
  static constexpr int kWgmmaK = 32;
  static constexpr int kUnroll = C::kScalesInLoop ? 2 : 1;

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
      if (is_last) move_to_next_stage();
      ptx::wgmma_wait(partials);
      if (is_last) release_stage(slot);
      promote(sums, partials, factors, round);
    }
  }

  __device__ void multiply(Partials& partials, int round) const {
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < C::kTileK; k += kWgmmaK) {
      ptx::wgmma<C::kRoundCols, C::kXType, C::kWType>(
          partials, x_.moved(k), w_.moved(round * C::kRoundCols * C::kTileK + k), k > 0);
    }
    ptx::wgmma_commit();
  }

  __device__ void move_to_next_stage() {
    constexpr int kStageBytes = sizeof(typename SharedMemory<C>::Stage);
    stages_.advance();
    const int bytes = stages_.slot() == 0 ? (1 - C::kStages) * kStageBytes : kStageBytes;
    x_ = x_.moved(bytes);
    w_ = w_.moved(bytes);
    stages_.wait_until_full();
  }

  // Both blocks of a cluster write to a stage, so both must hear that it is free: lane i tells
  // block i, and the other lanes get 0.
  __device__ static uint32_t barrier_to_signal(const Params& params, SharedMemory<C>& shared) {
    const uint32_t lane = ptx::lane_index();
    const uint32_t blocks = params.cluster_blocks;
    const uint32_t address = ptx::cluster_address(shared.stage_ring.empty, lane % blocks);
    return ptx::pinned(lane < blocks ? address : 0);
  }

  __device__ void release_stage(uint32_t slot) const {
    if (first_empty_ != 0) ptx::mbarrier_arrive_at(first_empty_ + slot * sizeof(uint64_t));
  }

  __device__ static void promote(Sums& sums, const Partials& partials, const Factors<C>& factors,
                                 int round) {
#pragma unroll
    for (int i = 0; i < C::kRoundCols / 2; ++i) {
      const int index = round * (C::kRoundCols / 2) + i;
      if constexpr (C::kScalesInLoop) {
        sums[index] += partials[i] * factors.values[index * 2 / C::kSegmentCols][i / 2 % 2];
      } else {
        sums[index] += partials[i];
      }
    }
  }

  const Params& params_;
  Cursor<C::kStages> stages_;
  SlabReader<C> slabs_;
  ptx::TileDescriptor x_;
  ptx::TileDescriptor w_;
  uint32_t first_empty_;
};

}  // namespace mirgemm::sm90
