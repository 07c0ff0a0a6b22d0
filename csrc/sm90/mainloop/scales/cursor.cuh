// A consumer's place among the tiles of block scales, on which its readers are built.
#pragma once

#include "sm90/mainloop/scales/layout.h"
#include "sm90/pipeline.cuh"

namespace mirgemm::sm90 {

// All lanes are at the same K step, and each has its own place within one. So a load adds a uniform
// register to an ordinary one, and a step costs no other arithmetic than moving the former on.
template <typename Scales>
class ScaleTileCursor {
 public:
  static constexpr bool kCanReach = true;

  // A K step is known by the steps that its span has `left`, with itself.
  __device__ void open(uint32_t left) {
    pipeline_.consumer_wait();
    next_start_ = left > kScaleTileSteps ? left - kScaleTileSteps : kNever;
    x_step_ = pipeline_.stage() * Scales::kXScales * sizeof(float);
    w_step_ = pipeline_.stage() * kScaleTileSteps * sizeof(typename Scales::StepOfW);
  }

  __device__ void close() { pipeline_.consumer_release(); }

  __device__ void reach(uint32_t left) {
    if (left != next_start_) [[likely]]
      return;
    close();
    open(left);
  }

 protected:
  // The scales of x in neighbouring steps are `x_stride` floats apart.
  __device__ ScaleTileCursor(typename Scales::State& state, uint32_t x_stride)
      : pipeline_(state.barriers), x_step_bytes_(x_stride * sizeof(float)) {}

  // For a scale of the first stage's first step. If ptxas knew that all lanes read the same one, it
  // would move that to a uniform register, and stall on shared memory to do so.
  __device__ static uint32_t place_of(const float* scale) {
    return ptx::pinned(__cvta_generic_to_shared(scale));
  }

  // What lies at such a place in the current step.
  template <typename Value>
  __device__ Value x_at(uint32_t place) const {
    return *static_cast<const Value*>(__cvta_shared_to_generic(place + x_step_));
  }

  template <typename Value>
  __device__ Value w_at(uint32_t place) const {
    return *static_cast<const Value*>(__cvta_shared_to_generic(place + w_step_));
  }

  __device__ void next_step() {
    x_step_ += x_step_bytes_;
    w_step_ += sizeof(typename Scales::StepOfW);
  }

  __device__ uint32_t stage() const { return pipeline_.stage(); }

 private:
  static constexpr uint32_t kNever = UINT32_MAX;

  PipelineState<kScaleStages> pipeline_;
  uint32_t x_step_bytes_;
  uint32_t next_start_;
  uint32_t x_step_;  // in bytes from the first stage's first
  uint32_t w_step_;
};

}  // namespace mirgemm::sm90
