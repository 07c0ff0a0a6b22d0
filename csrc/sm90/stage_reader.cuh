// A consumer or splitter thread's view of the stage ring.
#pragma once

#include "ptx/cluster.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/block.cuh"

namespace mirgemm::sm90 {

// The current stage is always full: a K step moves on to the next one, and waits for it, while its
// own wgmmas run.
template <typename C>
class StageReader {
 public:
  // One lane speaks for its warp, unless the warp loads what other threads write: an aligned w to
  // convert, or a quantizer's scales. Only a lane's own arrival orders that before the next write.
  static constexpr int kReleasingLanes =
      (C::kAligns && !is_fp8(C::kXType)) || (C::kQuantizes && C::kScalesInLoop) ? ptx::kWarpSize
                                                                                : 1;
  static_assert(kReleasingLanes == 1 || !C::kCanPair);

  __device__ StageReader(const Params& params, SharedMemory<C>& shared, uint32_t warp)
      : ring_(shared.stage_ring),
        x_(shared.stages[0].x[0] + (C::kSwapAB ? 0 : own_rows(warp))),
        w_(shared.stages[0].w + (C::kSwapAB ? own_rows(warp) : 0)),
        first_empty_(barrier_to_signal(params, shared)) {
    if (!C::kPingPong) wait();
  }

  __device__ uint32_t slot() const { return ring_.slot(); }

  // Of the 64-row operand, these name the warpgroup's own rows.
  __device__ ptx::TileDescriptor x() const { return x_.moved(kStageBytes, slot()); }
  __device__ ptx::TileDescriptor w() const { return w_.moved(kStageBytes, slot()); }

  // The same as wgmma's operands.
  __device__ ptx::TileDescriptor a() const { return C::kSwapAB ? w() : x(); }
  __device__ ptx::TileDescriptor b() const { return C::kSwapAB ? x() : w(); }

  __device__ void move_to_next() {
    ring_.advance();
    wait();
  }

  // Past stages that the other warpgroup has taken.
  __device__ void skip(uint32_t steps) {
    ring_.advance(steps);
    wait();
  }

  __device__ void release(uint32_t slot) const {
    if constexpr (kReleasingLanes > 1) {
      cuda::ptx::mbarrier_arrive(ring_.empty(slot));
    } else if (first_empty_ != 0) {
      ptx::mbarrier_arrive_at(first_empty_ + slot * sizeof(uint64_t));
    }
  }

 private:
  static constexpr int kStageBytes = sizeof(typename SharedMemory<C>::Stage);

  // The aligner leaves the fence to us, as its own would wait for all of its copies.
  __device__ void wait() const {
    ring_.consumer_wait();
    if (C::kAligns && is_fp8(C::kXType)) cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  }

  __device__ static uint32_t own_rows(uint32_t warp) {
    return C::kPingPong ? 0 : warp / kGroupWarps * ptx::kWgmmaRows * kSwizzleBytes;
  }

  // Both blocks of a pair write to a stage, so both must hear that it is free: lane i tells block
  // i, and the other lanes get 0. Any other block tells only itself.
  __device__ static uint32_t barrier_to_signal(const Params& params, SharedMemory<C>& shared) {
    const uint32_t lane = ptx::lane_index();
    const uint32_t blocks = params.sharing_blocks;
    const uint32_t rank = blocks > 1 ? lane % 2 : cuda::ptx::get_sreg_cluster_ctarank();
    const uint32_t address = ptx::cluster_address(shared.stage_ring.empty, rank);
    return ptx::pinned(lane < blocks ? address : 0);
  }

  PipelineState<C::kStages> ring_;
  ptx::TileDescriptor x_;  // in the first stage
  ptx::TileDescriptor w_;
  uint32_t first_empty_;
};

}  // namespace mirgemm::sm90
