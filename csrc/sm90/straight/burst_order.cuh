// Has two warpgroups start their bursts in turn. Left alone, their wgmmas would interleave and end
// together, and then both would promote while the tensor cores idle.
//
// A turn passes every few hundred cycles, so it uses a named barrier for each warpgroup, which is
// faster than the mbarriers of turns.cuh. Both must take the same number of turns.
#pragma once

#include "sm90/block.cuh"

namespace mirgemm::sm90::straight {

template <typename C>
class BurstOrder {
 public:
  // The first warpgroup has the first turn, and takes one more at the end to leave no barrier open.
  __device__ explicit BurstOrder(uint32_t warp) : group_(warp / kGroupWarps) {
    if (group_ == 1) pass();
  }

  __device__ ~BurstOrder() {
    if (group_ == 0) take();
  }

  BurstOrder(const BurstOrder&) = delete;
  BurstOrder& operator=(const BurstOrder&) = delete;

  __device__ void take() const {
    if constexpr (C::kOrdersBursts) ptx::wait_for_other_warpgroup(group_);
  }

  __device__ void pass() const {
    if constexpr (C::kOrdersBursts) ptx::signal_warpgroup(1 - group_);
  }

 private:
  uint32_t group_;
};

}  // namespace mirgemm::sm90::straight
