// The orders in which the consumer warpgroups of a direct mainloop take a block's tiles.
//
// Only a loop that never promotes can hide its epilogue by ping-pong. Promotion needs both
// warpgroups to keep the tensor cores busy, and neither has the registers for a second set of
// partial accumulators.
#pragma once

#include "sm90/part.cuh"

namespace mirgemm::sm90 {

// All warpgroups work on every tile together.
struct InOrder {
  struct State {};

  __device__ static void init(State& /*state*/) {}
  __device__ InOrder(State& /*state*/, uint32_t /*warp*/, auto& /*stages*/, uint32_t /*steps*/) {}
  __device__ void take_turn(const auto& /*stages*/) {}
  __device__ void pass_turn(auto& /*stages*/, uint32_t /*steps*/) {}
};

// Two warpgroups take whole tiles in turn, so that one's epilogue runs beside the other's K loop.
//
// They share the producer's pipeline, whose barriers have only one bit of phase. So a warpgroup
// must not wait on them until the other has consumed its own stages, and has seen the first stage
// of the next tile full. The turn is a pipeline of one stage, which the first warpgroup fills and
// the second empties.
class PingPong {
 public:
  using State = PipelineBarriers<1>;

  __device__ static void init(State& state) { state.init(kWarpgroupThreads, kWarpgroupThreads); }

  // All tiles have `steps` K steps.
  __device__ PingPong(State& state, uint32_t warp, auto& stages, uint32_t steps)
      : turn_(state), is_first_(warp < kWarpgroupWarps) {
    if (!is_first_) stages.skip(steps);
  }

  __device__ void take_turn(auto& stages) {
    is_first_ ? turn_.producer_acquire() : turn_.consumer_wait();
    stages.move_to_next();
  }

  __device__ void pass_turn(auto& stages, uint32_t steps) {
    is_first_ ? turn_.producer_commit() : turn_.consumer_release();
    stages.skip(steps - 1);  // the first of the other's is the current one
  }

 private:
  PipelineState<1> turn_;
  bool is_first_;
};

}  // namespace mirgemm::sm90
