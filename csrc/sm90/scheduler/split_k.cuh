// Cluster split-K: the blocks of a cluster take the same tile, and each a part of its K. The
// epilogue adds up their accumulators. A launch that does not split K is simply persistent.
#pragma once

#include "sm90/scheduler/persistent.cuh"

namespace mirgemm::sm90 {

template <typename Shape>
class SplitKScheduler : public PersistentScheduler<Shape> {
  using Base = PersistentScheduler<Shape>;

 public:
  static constexpr bool kSplitsK = true;

  __device__ SplitKScheduler(const Params& params, typename Base::State& state)
      : Base(params, state), steps_(own_steps(params)) {}

  __device__ WorkTile tile() const { return with_steps(Base::tile(), steps_); }

 private:
  __device__ static StepRange own_steps(const Params& params) {
    const KSplit& split = params.scheduler.split;
    return split[split.parts() > 1 ? cuda::ptx::get_sreg_cluster_ctarank() : 0];
  }

  __device__ static WorkTile with_steps(const OutputTile& tile, StepRange steps) {
    return {tile, steps.first, steps.first + steps.count};
  }

  StepRange steps_;
};

}  // namespace mirgemm::sm90
