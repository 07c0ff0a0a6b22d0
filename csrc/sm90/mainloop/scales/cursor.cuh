// A consumer's place in the pipeline of tiles of block scales.
#pragma once

#include "sm90/mainloop/scales/layout.h"
#include "sm90/pipeline.cuh"

namespace mirgemm::sm90 {

// A K step is known by the steps that its span has `left`, with itself.
class ScaleTileCursor {
 public:
  __device__ explicit ScaleTileCursor(PipelineBarriers<kScaleStages>& barriers)
      : pipeline_(barriers) {}

  __device__ uint32_t stage() const { return pipeline_.stage(); }

  // For the first step of a scale tile.
  __device__ void open(uint32_t left) {
    pipeline_.consumer_wait();
    next_start_ = left > kScaleTileSteps ? left - kScaleTileSteps : kNever;
  }

  __device__ void close() { pipeline_.consumer_release(); }

  // Moves on to the next scale tile if that starts with this step, and says whether it did.
  __device__ bool reach(uint32_t left) {
    if (left != next_start_) [[likely]]
      return false;
    close();
    open(left);
    return true;
  }

 private:
  static constexpr uint32_t kNever = UINT32_MAX;

  PipelineState<kScaleStages> pipeline_;
  uint32_t next_start_;
};

}  // namespace mirgemm::sm90
