// A pipeline: a circular buffer of stages in shared memory, between producers and consumers.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "ptx/mbarrier.cuh"
#include "ptx/warp.cuh"

namespace mirgemm::sm90 {

// Lives in shared memory. `full` passes a stage to the consumers, and `empty` passes it back.
template <int kStages>
struct PipelineBarriers {
  uint64_t full[kStages];
  uint64_t empty[kStages];

  // Takes the number of arrivals that each side makes for a stage.
  __device__ void init(uint32_t producers, uint32_t consumers) {
    for (int stage = 0; stage < kStages; ++stage) {
      cuda::ptx::mbarrier_init(&full[stage], producers);
      cuda::ptx::mbarrier_init(&empty[stage], consumers);
    }
  }
};

// One thread's position in a pipeline.
template <int kStages>
class PipelineState {
 public:
  __device__ explicit PipelineState(PipelineBarriers<kStages>& barriers) : barriers_(barriers) {}

  __device__ uint32_t stage() const { return kStages == 1 ? 0 : stage_; }
  __device__ uint64_t* full() const { return &barriers_.full[stage()]; }
  __device__ uint64_t* empty() const { return empty(stage()); }
  __device__ uint64_t* empty(uint32_t stage) const { return &barriers_.empty[stage]; }

  // A fresh barrier counts as having ended an odd phase, so a producer's first round does not wait.
  __device__ void producer_acquire() const { ptx::mbarrier_wait(empty(), phase_ ^ 1); }
  __device__ void consumer_wait() const { ptx::mbarrier_wait(full(), phase_); }

  // Every thread arrives for itself, and moves on to the next stage.
  __device__ void producer_commit() { arrive_and_advance(full()); }
  __device__ void consumer_release() { arrive_and_advance(empty()); }

  __device__ void advance() {
    if constexpr (kStages == 2) {
      phase_ ^= stage_;
      stage_ ^= 1;
    } else if (++stage_ == kStages) {
      stage_ = 0;
      phase_ ^= 1;
    }
  }

  __device__ void settle() {
    stage_ = ptx::settled(stage_);
    phase_ = ptx::settled(phase_);
  }

  __device__ void advance(uint32_t stages) {
    phase_ ^= (stage_ + stages) / kStages % 2;
    stage_ = (stage_ + stages) % kStages;
  }

 private:
  __device__ void arrive_and_advance(uint64_t* barrier) {
    cuda::ptx::mbarrier_arrive(barrier);
    advance();
  }

  PipelineBarriers<kStages>& barriers_;
  uint32_t stage_ = 0;
  uint32_t phase_ = 0;
};

}  // namespace mirgemm::sm90
