// A ring of shared-memory slots between a producer and its consumers.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "ptx/mbarrier.cuh"

namespace mirgemm::sm90 {

// Lives in shared memory. `full` passes a slot to the consumers, and `empty` passes it back.
template <int kSlots>
struct PipelineBarriers {
  uint64_t full[kSlots];
  uint64_t empty[kSlots];

  __device__ void init(uint32_t producers, uint32_t consumers) {
    for (int slot = 0; slot < kSlots; ++slot) {
      cuda::ptx::mbarrier_init(&full[slot], producers);
      cuda::ptx::mbarrier_init(&empty[slot], consumers);
    }
  }
};

// One party's place in a ring.
template <int kSlots>
class PipelineState {
 public:
  __device__ explicit PipelineState(PipelineBarriers<kSlots>& barriers) : barriers_(barriers) {}

  __device__ uint32_t slot() const { return kSlots == 1 ? 0 : slot_; }
  __device__ uint64_t* full() const { return &barriers_.full[slot()]; }
  __device__ uint64_t* empty() const { return empty(slot()); }
  __device__ uint64_t* empty(uint32_t slot) const { return &barriers_.empty[slot]; }

  // A fresh barrier counts as having ended an odd phase, so the first lap does not wait.
  __device__ void producer_acquire() const { ptx::mbarrier_wait(empty(), lap_parity_ ^ 1); }
  __device__ void consumer_wait() const { ptx::mbarrier_wait(full(), lap_parity_); }

  // Every thread arrives for itself, and moves on to the next slot.
  __device__ void producer_commit() { arrive_and_advance(full()); }
  __device__ void consumer_release() { arrive_and_advance(empty()); }

  __device__ void advance() {
    if (++slot_ == kSlots) {
      slot_ = 0;
      lap_parity_ ^= 1;
    }
  }

  __device__ void advance(uint32_t slots) {
    lap_parity_ ^= (slot_ + slots) / kSlots % 2;
    slot_ = (slot_ + slots) % kSlots;
  }

 private:
  __device__ void arrive_and_advance(uint64_t* barrier) {
    cuda::ptx::mbarrier_arrive(barrier);
    advance();
  }

  PipelineBarriers<kSlots>& barriers_;
  uint32_t slot_ = 0;
  uint32_t lap_parity_ = 0;
};

}  // namespace mirgemm::sm90
