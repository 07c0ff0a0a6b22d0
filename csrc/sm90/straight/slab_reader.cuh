// A consumer thread's view of the slab ring.
#pragma once

#include "sm90/block.cuh"

namespace mirgemm::sm90::straight {

// The product of both operands' scales in one K step, for each segment and this thread's two rows.
template <typename C>
struct Factors {
  float values[C::kSegments][2];
};

template <typename C>
struct StepScales {
  // Volatile, or the compiler would put each off until the promotion that needs it.
  __device__ Factors<C> products() const {
    Factors<C> factors;
#pragma unroll
    for (int segment = 0; segment < C::kSegments; ++segment) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        asm volatile("mul.f32 %0, %1, %2;"
                     : "=f"(factors.values[segment][half])
                     : "f"(x[half]), "f"(w[segment]));
      }
    }
    return factors;
  }

  float x[2];
  float w[C::kSegments];
};

template <typename C>
class SlabReader {
 public:
  __device__ SlabReader(const Params& params, SharedMemory<C>& shared, uint32_t warp)
      : shared_(shared), ring_(shared.slab_ring) {
    if constexpr (C::kHasSlabs) {
      const bool by_rows = params.x_slab_order == SlabOrder::row_major;
      const uint32_t row_stride = by_rows ? kScaleTileSteps : 1;
      step_stride_ = ptx::uniform(by_rows ? 1 : C::kTileM);
      second_row_ = ptx::uniform(kAtomRows * row_stride);
      // Zero, but not so that ptxas can tell. It would move scales that all lanes share to uniform
      // registers, and wait for shared memory to do so.
      first_line_ = ptx::pinned(ptx::lane_index()) / ptx::kWarpSize;
      first_cell_ = ptx::pinned((warp * kWarpRows + ptx::lane_index() / 4) * row_stride);
    }
  }

  __device__ void open() {
    ring_.consumer_wait();
    x_ = shared_.slabs.x + ring_.slot() * C::kSlabCells + first_cell_;
    w_ = shared_.slabs.w + ring_.slot() * kScaleTileSteps + first_line_;
  }

  __device__ void close() { ring_.consumer_release(); }

  // Of the open slab's tile.
  __device__ uint32_t phase() const { return ptx::uniform(shared_.slabs.phases[ring_.slot()]); }

  // For each of the open slab's steps in turn.
  __device__ StepScales<C> next() {
    StepScales<C> scales{.x = {x_[0], x_[second_row_]}};
#pragma unroll
    for (int segment = 0; segment < C::kSegments; ++segment) scales.w[segment] = (*w_)[segment];
    x_ += step_stride_;
    ++w_;
    return scales;
  }

 private:
  SharedMemory<C>& shared_;
  PipelineState<kScaleStages> ring_;

  // Where this thread's scales lie in a slab.
  uint32_t first_line_;
  uint32_t first_cell_;
  uint32_t second_row_;
  uint32_t step_stride_;

  // The next step's.
  const float* x_;
  const float (*w_)[round_up(C::kSegments, 4)];
};

}  // namespace mirgemm::sm90::straight
