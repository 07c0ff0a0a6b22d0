// The consumers' K loop for 16-bit and TF32 operands, and for FP8 with accum="fast". Tensor cores
// read both from the stages and keep the sums, so a warp only queues wgmmas, one step ahead.
#pragma once

#include "sm90/floats/operands.cuh"
#include "sm90/stage_reader.cuh"
#include "sm90/turns.cuh"

namespace mirgemm::sm90 {

template <typename C>
class DirectLoop {
 public:
  using Accumulators = float[C::kAccumulators];  // laid out as ptx::wgmma's

  __device__ DirectLoop(const Params& params, SharedMemory<C>& shared, uint32_t warp)
      : steps_(own_steps<C>(params).count),
        transposed_(floats::transposed_operands<C>(params)),
        stages_(params, shared, warp),
        turns_(shared, warp) {}

  // Adds the next tile's products to `sums`. The instruction holds the layouts as constants.
  __device__ void run(Accumulators& sums) {
    if (steps_ == 0) return;
    if constexpr (!C::kTakesTransposed) {
      multiply<false, false>(sums);
    } else if (transposed_.a) {
      transposed_.b ? multiply<true, true>(sums) : multiply<true, false>(sums);
    } else {
      transposed_.b ? multiply<false, true>(sums) : multiply<false, false>(sums);
    }
  }

 private:
  static constexpr int kWgmmas = kSwizzleBytes / ptx::kWgmmaRowBytes;  // a step

  template <bool kA, bool kB>
  __device__ void multiply(Accumulators& sums) {
    constexpr ptx::Transposed kTransposed{.a = kA, .b = kB};
    if constexpr (C::kPingPong) stages_.skip(turns_.take() ? steps_ : 0);
    uint32_t last_slot = 0;
#pragma unroll 1
    for (uint32_t step = 0; step < steps_; ++step) {
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < kWgmmas; ++i) {
#pragma unroll
        for (int strip = 0; strip < C::kStrips; ++strip) {
          const ptx::TileDescriptor a = stages_.a().moved(strip * ptx::kWgmmaRows * kSwizzleBytes);
          ptx::wgmma<C::kAccCols, C::kXType, C::kWType, kTransposed>(
              strip_of<C>(sums, strip), slice(a, i, kA), slice(stages_.b(), i, kB), true);
        }
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      if (step > 0) stages_.release(last_slot);
      last_slot = stages_.slot();
      stages_.move_to_next();
    }
    if constexpr (C::kPingPong) turns_.pass();
    ptx::wgmma_wait(sums);
    stages_.release(last_slot);
  }

  // The part of a tile that a step's i-th wgmma takes.
  __device__ static ptx::TileDescriptor slice(ptx::TileDescriptor tile, int i, bool is_transposed) {
    constexpr int kPanelBytes = C::kTileK * kSwizzleBytes;
    return is_transposed ? tile.in_panels(kPanelBytes).moved(i * kPanelBytes / kWgmmas)
                         : tile.moved(i * ptx::kWgmmaRowBytes);
  }

  uint32_t steps_;
  ptx::Transposed transposed_;
  StageReader<C> stages_;
  Turns<C> turns_;
};

}  // namespace mirgemm::sm90
