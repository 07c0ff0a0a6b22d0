// The aligner warps. They take the place of TMA for a w whose rows are dense, but start at any
// byte. Rows of whole, aligned words are copied here, a word at a time. Any others go through
// shifter.cuh.
//
// Zeros stand for what lies beyond K. Rows beyond w are left out, as they reach only outputs that
// are never stored.
#pragma once

#include "ptx/grid_dependency.cuh"
#include "ptx/tma.cuh"
#include "sm90/unaligned/shifter.cuh"

namespace mirgemm::sm90::unaligned {

// As the tile loader does.
template <typename C>
__device__ inline void prefetch(const Params& params, uint32_t first_row, uint32_t thread) {
  const StepRange steps = own_steps<C>(params);
  const uint32_t k = steps.first * C::kTileK;
  const uint32_t end = min(k + min(steps.count, params.prefetch_steps) * C::kTileK, params.k);
  if (thread >= C::kTileN || first_row + thread >= params.n || k + kVectorBytes > end) return;
  const uint8_t* first = params.w.row_data(first_row + thread) + k;
  ptx::prefetch_bytes(first - misalignment(first), (end - k) / kVectorBytes * kVectorBytes);
}

template <typename C>
__device__ inline void copy_words(const Params& params, SharedMemory<C>& shared,
                                  PipelineState<C::kStages>& ring, uint32_t thread) {
  using Lanes = RowLanes<C, uint32_t>;
  const Lanes lanes(thread);
  const StepRange steps = own_steps<C>(params);
  const int64_t pass_bytes = Lanes::kRowsAtOnce * params.w.row_stride;
  for (TileScheduler<C> walk(params, shared); !walk.done(); walk.next()) {
    const uint32_t top = walk.origin().col + lanes.first_row;
    const uint32_t passes = Lanes::passes(top, params.n);
    const uint8_t* row = params.w.row_data(top);
#pragma unroll 1
    for (uint32_t step = steps.first; step < steps.first + steps.count; ++step) {
      const uint32_t k = step * C::kTileK + lanes.byte;
      const auto copy = [&](uint32_t count, bool exists) {
        const uint8_t* source = row + (exists ? k : 0);
#pragma unroll
        for (int pass = 0; pass < Lanes::kPasses; ++pass, source += pass_bytes) {
          uint32_t* place = lanes.place(shared, ring.slot(), pass);
          if (pass < count) ptx::cp_async_word(place, source, exists);
        }
      };
      ring.producer_acquire();
      // Each test would cost as much as a copy, so they are left out where they can be.
      if ((step + 1) * C::kTileK > params.k) {
        copy(passes, k < params.k);
      } else if (passes < Lanes::kPasses) {
        copy(passes, true);
      } else {
        copy(Lanes::kPasses, true);
      }
      ptx::cp_async_arrive(ring.full());
      ring.advance();
    }
  }
}

template <typename C>
__device__ inline void align_w(const Params& params, SharedMemory<C>& shared, uint32_t thread) {
  prefetch<C>(params, TileScheduler<C>(params, shared).origin().col, thread);
  ptx::wait_for_earlier_kernels();
  PipelineState ring(shared.stage_ring);
  if (params.w.has_rows_on(sizeof(uint32_t)) && params.k % sizeof(uint32_t) == 0) {
    copy_words(params, shared, ring, thread);
  } else {
    Shifter<C>(params, shared, thread).run(ring);
  }
  // As for the tile loader, one more stage follows the last, and stays empty.
  ring.producer_acquire();
  ring.producer_commit();
  ptx::cp_async_commit();
  ptx::cp_async_wait<0>();
}

}  // namespace mirgemm::sm90::unaligned
