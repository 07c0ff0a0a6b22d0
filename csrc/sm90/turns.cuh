// Two warpgroups that take a block's tiles in turn, so that one's epilogue runs beside the other's
// K loop. They share the stage ring, whose barriers cannot tell one lap from the next but one. So a
// warpgroup stays away from the ring until the other has seen the first stage of its tile full.
#pragma once

#include "sm90/block.cuh"

namespace mirgemm::sm90 {

// The turn is a ring of one slot, which the first warpgroup fills and the second empties.
template <typename C>
class Turns {
 public:
  __device__ Turns(SharedMemory<C>& shared, uint32_t warp)
      : ring_(shared.turn_ring), is_first_(warp < kGroupWarps), follows_(!is_first_) {}

  // Waits for this warpgroup's turn, and says whether the other has had one before it.
  __device__ bool take() {
    is_first_ ? ring_.producer_acquire() : ring_.consumer_wait();
    return follows_;
  }

  __device__ void pass() {
    is_first_ ? ring_.producer_commit() : ring_.consumer_release();
    follows_ = true;
  }

 private:
  PipelineState<1> ring_;
  bool is_first_;
  bool follows_;
};

}  // namespace mirgemm::sm90
