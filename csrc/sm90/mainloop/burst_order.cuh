// Has two warpgroups start their bursts in turn. Left alone, their wgmmas would interleave and end
// together, and then both would promote while the tensor cores idle.
//
// The turn passes every few hundred cycles, so each warpgroup has a named barrier, which is faster
// than an mbarrier. Both must take the same number of turns.
#pragma once

#include "sm90/part.cuh"

namespace mirgemm::sm90 {

template <bool kIsOrdered>
class BurstOrder {
 public:
  // The first warpgroup has the first turn, and takes one more at the end to leave no barrier open.
  __device__ explicit BurstOrder(uint32_t warp) : warpgroup_(warp / kWarpgroupWarps) {
    if (warpgroup_ == 1) pass();
  }

  __device__ ~BurstOrder() {
    if (warpgroup_ == 0) take();
  }

  BurstOrder(const BurstOrder&) = delete;
  BurstOrder& operator=(const BurstOrder&) = delete;

  __device__ void take() const {
    if constexpr (kIsOrdered) ptx::wait_for_other_warpgroup(warpgroup_);
  }

  __device__ void pass() const {
    if constexpr (kIsOrdered) ptx::signal_warpgroup(1 - warpgroup_);
  }

 private:
  uint32_t warpgroup_;
};

}  // namespace mirgemm::sm90
