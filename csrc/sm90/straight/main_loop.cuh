// The consumers' K loop, with x as wgmma's 64-row operand.
//
// FP8 tensor cores keep only about 14 bits of a sum. So each pass starts from zero, and is then
// promoted: added to fp32 sums, times its block scales. A K step has a pass for each round of the
// tile's columns, or for each chunk of K that has scales of its own.
//
// While one warpgroup promotes, the other has the tensor cores, and promotion alone takes nearly
// all of that time. Everything else (barriers, scales, addresses) therefore happens while the
// warpgroup's own wgmmas run. A narrow tile's pass is too short to hide all of that, but leaves
// registers for a second one's sums. So it takes its steps in bursts.
#pragma once

#include "sm90/fine/cell_reader.cuh"
#include "sm90/stage_reader.cuh"
#include "sm90/straight/burst_order.cuh"
#include "sm90/straight/slab_reader.cuh"

namespace mirgemm::sm90::straight {

template <typename C>
class MainLoop {
 public:
  using Accumulators = float[C::kAccumulators];  // laid out as ptx::wgmma's

  __device__ MainLoop(const Params& params, SharedMemory<C>& shared, uint32_t warp)
      : params_(params),
        slabs_(params, shared, warp),
        stages_(params, shared, warp),
        order_(warp) {}

  // Adds the next tile's products to `sums`. Which sums share a scale must be known to the
  // compiler, so each phase has a loop of its own.
  __device__ __forceinline__ void run(Accumulators& sums) {
    if constexpr (C::kScalesInLoop) slabs_.open();
    uint32_t phase = 0;
    if constexpr (C::kOffsets > 1) phase = slabs_.phase();
    run_phase<0, C::kOffsets>(sums, phase);
  }

  // Passes over a tile that has no rows for this warpgroup, and leaves the tensor cores to the
  // other.
  __device__ void skip() {
    if constexpr (C::kScalesInLoop) slabs_.open();
    for_each_slab([&](uint32_t& left, uint32_t stop) {
#pragma unroll 1
      do {
        __syncwarp();
        stages_.release(stages_.slot());
        stages_.move_to_next();
      } while (--left > stop);
    });
  }

 private:
  static constexpr int kPasses = C::kChunks * C::kRounds;

  // A chunk is too short for the other warpgroup to hide its latency, so the next one runs while it
  // is promoted. A scale for each of 128 columns leaves no registers for that.
  static constexpr bool kOverlaps = C::kChunks > 1 && C::kSegments < 128;
  static constexpr int kBuffers = kOverlaps ? 2 : 1;

  using Partials = float[C::kRoundCols / 2];

  __device__ static int first_col(int pass) { return pass % C::kRounds * C::kRoundCols; }

  template <int kFirst, int kCount>
  __device__ __forceinline__ void run_phase(Accumulators& sums, uint32_t phase) {
    if constexpr (kCount == 1) {
      for_each_slab([&](uint32_t& left, uint32_t stop) {
        run_steps<kFirst * C::kSegmentRows / C::kOffsets>(sums, left, stop);
      });
    } else if (phase < kFirst + kCount / 2) {
      run_phase<kFirst, kCount / 2>(sums, phase);
    } else {
      run_phase<kFirst + kCount / 2, kCount / 2>(sums, phase);
    }
  }

  // Calls run(steps left, those left after the slab), which counts them down. The first slab is
  // already open.
  template <typename Run>
  __device__ void for_each_slab(Run run) {
#pragma unroll 1
    for (uint32_t left = params_.split.steps();;) {
      run(left, C::kScalesInLoop ? left - min(left, C::kScaleTileSteps) : 0);
      if constexpr (C::kScalesInLoop) slabs_.close();
      if (left == 0) return;
      if constexpr (C::kScalesInLoop) slabs_.open();
    }
  }

  // The tile starts at row kOffset of its first segment.
  template <int kOffset>
  __device__ void run_steps(Accumulators& sums, uint32_t& left, uint32_t stop) {
    if constexpr (C::kBurstSteps > 1) {
#pragma unroll 1
      for (; left >= stop + C::kBurstSteps; left -= C::kBurstSteps) burst<kOffset>(sums);
      if (left == stop) return;
    }
#pragma unroll 1
    do {
      step<kOffset>(sums);
      // With many loops ptxas keeps their counters in slower registers, so these go round less.
      if constexpr (C::kOffsets > 1 && C::kBurstSteps == 1) {
        if (--left == stop) break;
        step<kOffset>(sums);
      }
    } while (--left > stop);
  }

  // Each step is promoted while the next one runs, with the same bits as one after the other. No
  // wgmma may be under way where a loop goes round, so the last is waited for.
  template <int kOffset>
  __device__ void burst(Accumulators& sums) {
    static_assert(kPasses == 1 && !C::kIsFine);
    uint32_t slots[2]{stages_.slot()};
    Partials partials[2];
    order_.take();
    multiply(partials[0], 0);
#pragma unroll
    for (int i = 0; i < C::kBurstSteps; ++i) {
      const int to_come = C::kBurstSteps - 1 - i;
      [[maybe_unused]] StepScales<C> scales;
      [[maybe_unused]] Factors<C> factors;
      if constexpr (C::kHasSlabs) scales = slabs_.next();
      stages_.move_to_next();
      if (to_come > 0) {
        slots[(i + 1) % 2] = stages_.slot();
        multiply(partials[(i + 1) % 2], 0);
      }
      if (to_come == 1) order_.pass();
      if constexpr (C::kHasSlabs) factors = scales.products();
      to_come > 0 ? ptx::wgmma_wait<1>() : ptx::wgmma_wait<0>();
      stages_.release(slots[i % 2]);
#pragma unroll
      for (int at = 0; at < C::kAccumulators; ++at) {
        promote<kOffset>(sums, at, ptx::once_done(partials[i % 2][at]), factors);
      }
    }
  }

  template <int kOffset>
  __device__ static void promote(Accumulators& sums, int at, float partial,
                                 const Factors<C>& factors) {
    if constexpr (C::kHasSlabs) {
      sums[at] += partial * factors.values[(kOffset + at * 2) / C::kSegmentRows][at / 2 % 2];
    } else {
      sums[at] += partial;
    }
  }

  template <int kOffset>
  __device__ void step(Accumulators& sums) {
    const uint32_t slot = stages_.slot();
    [[maybe_unused]] StepScales<C> scales;
    [[maybe_unused]] Factors<C> factors;
    [[maybe_unused]] fine::Factors<C, C::kRoundCols> fine_factors;
    if constexpr (C::kHasSlabs) scales = slabs_.next();
    Partials partials[kBuffers];
    multiply(partials[0], 0);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const bool is_last = pass == kPasses - 1;
      if constexpr (C::kIsFine) {
        fine_factors = slabs_.template read<C::kRoundCols>(pass / C::kRounds, first_col(pass));
      }
      if (is_last) stages_.move_to_next();
      if constexpr (C::kHasSlabs) {
        // Among the wgmmas, the products would hold them up until the scales have been read.
        if (!is_last) ptx::end_basic_block(params_.k);
        if (pass == 0) factors = scales.products();
      }
      ptx::wgmma_wait(partials[pass % kBuffers]);
      if (kOverlaps && !is_last) multiply(partials[(pass + 1) % kBuffers], pass + 1);
      if (is_last) stages_.release(slot);
#pragma unroll
      for (int i = 0; i < C::kRoundCols / 2; ++i) {
        const int at = first_col(pass) / 2 + i;
        const float partial = partials[pass % kBuffers][i];
        if constexpr (C::kIsFine) {
          fine_factors.promote(sums[at], partial, i);
        } else {
          promote<kOffset>(sums, at, partial, factors);
        }
      }
      if (!kOverlaps && !is_last) multiply(partials[0], pass + 1);
    }
    if constexpr (C::kIsFine) slabs_.advance();
  }

  __device__ void multiply(Partials& partials, int pass) const {
    const int first_k = pass / C::kRounds * C::kChunkK;
    const ptx::TileDescriptor x = stages_.x().moved(first_k);
    const ptx::TileDescriptor w = stages_.w().moved(first_col(pass) * C::kTileK + first_k);
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < C::kChunkK; k += ptx::kWgmmaRowBytes) {
      ptx::wgmma<C::kRoundCols, C::kXType, C::kWType>(partials, x.moved(k), w.moved(k), k > 0);
    }
    ptx::wgmma_commit();
  }

  const Params& params_;
  std::conditional_t<C::kIsFine, fine::CellReader<C>, SlabReader<C>> slabs_;
  StageReader<C> stages_;
  BurstOrder<C> order_;
};

}  // namespace mirgemm::sm90::straight
