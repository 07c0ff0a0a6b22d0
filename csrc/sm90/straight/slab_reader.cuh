// A consumer thread's view of the slab ring.
#pragma once

#include "sm90/block.cuh"

namespace mirgemm::sm90::straight {

// The product of both operands' scales in one K step, for each segment and this thread's two rows.
template <typename C>
struct Factors {
  float values[C::kSegments][2];
};

// Any arithmetic that ptxas lifts in among a step's wgmmas starves the tensor cores. So the
// products come after the branch that opens a slab, and where a step is long enough they wait for
// loads that come after it too. A narrow tile cannot hide those loads, and reads one step ahead.
template <typename C>
class SlabReader {
 public:
  __device__ SlabReader(const Params& params, SharedMemory<C>& shared, uint32_t warp)
      : params_(params), shared_(shared), ring_(shared.slab_ring) {
    if constexpr (C::kScalesInLoop) {
      const bool by_rows = params.x_slab_order == SlabOrder::row_major;
      const uint32_t row_stride = by_rows ? kSlabSteps : 1;
      step_stride_ = ptx::uniform(by_rows ? 1 : C::kTileM);
      second_row_ = ptx::uniform(kAtomRows * row_stride);
      // Zero, but not so that ptxas can tell. It would move scales that all lanes share to uniform
      // registers, and wait for shared memory to do so.
      first_line_ = ptx::pinned(ptx::lane_index()) / ptx::kWarpSize;
      first_cell_ = ptx::pinned((warp * kWarpRows + ptx::lane_index() / 4) * row_stride);
    }
  }

  __device__ void start_tile() {
    if constexpr (kReadsAhead) {
      open_slab();
      read_step();
    }
  }

  // For each step of the tile in turn.
  __device__ Factors<C> next(uint32_t step) {
    const bool is_last = step + 1 == params_.split.steps();
    const bool ends_slab = step % kSlabSteps == kSlabSteps - 1 || is_last;
    if constexpr (kReadsAhead) {
      if (ends_slab) {
        ring_.release();
        if (!is_last) open_slab();
      }
      const Factors<C> factors = products();
      if (!is_last) read_step();
      return factors;
    } else {
      if (step % kSlabSteps == 0) open_slab();
      read_step();
      const Factors<C> factors = products();
      if (ends_slab) ring_.release();
      return factors;
    }
  }

 private:
  static constexpr bool kReadsAhead = C::kLayout.reads_scales_ahead;

  __device__ void open_slab() {
    ring_.wait_until_full();
    x_index_ = ring_.slot() * (C::kTileM * kSlabSteps) + first_cell_;
    w_index_ = ring_.slot() * kSlabSteps + first_line_;
  }

  __device__ void read_step() {
    x_[0] = shared_.slabs.x[x_index_];
    x_[1] = shared_.slabs.x[x_index_ + second_row_];
#pragma unroll
    for (int segment = 0; segment < C::kSegments; ++segment) {
      w_[segment] = shared_.slabs.w[w_index_][segment];
    }
    x_index_ += step_stride_;
    ++w_index_;
  }

  // Volatile, or the compiler would put each off until the promotion that needs it.
  __device__ Factors<C> products() const {
    Factors<C> factors;
#pragma unroll
    for (int segment = 0; segment < C::kSegments; ++segment) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        asm volatile("mul.f32 %0, %1, %2;"
                     : "=f"(factors.values[segment][half])
                     : "f"(x_[half]), "f"(w_[segment]));
      }
    }
    return factors;
  }

  const Params& params_;
  SharedMemory<C>& shared_;
  Cursor<kSlabSlots> ring_;

  // Where this thread's scales lie in a slab.
  uint32_t first_line_;
  uint32_t first_cell_;
  uint32_t second_row_;
  uint32_t step_stride_;

  // The scales that were last read, and the place of those after them.
  float x_[2];
  float w_[C::kSegments];
  uint32_t x_index_;
  uint32_t w_index_;
};

}  // namespace mirgemm::sm90::straight
