// The mainloop for two FP8 operands, with w as wgmma's operand A. Each K step is promoted, for the
// reason that promoting.cuh gives. Its tiles have few rows of x, so that memory sets the pace, and
// a plain loop keeps up.
//
// It takes scales step by step: fine-grained ones, and those that the kernel computes.
#pragma once

#include "sm90/mainloop/base.cuh"

namespace mirgemm::sm90 {

// Adds the partial accumulators of a step's chunks, which a wait has just covered.
template <int kChunks, int kCount>
__device__ inline void promote_step(float (&acc)[kCount], float (&partials)[kChunks][kCount],
                                    const auto& scales) {
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scales.promote(acc[i], ptx::once_done(partials[chunk][i]), chunk, i);
    }
  }
}

// Adds the current stage's w times a K step of x to the accumulators, and moves on to the next
// stage. The step's scales are read while its wgmmas run.
template <int kChunks, typename Producer, int kCount>
__device__ inline void multiply_and_promote(float (&acc)[kCount], StageReader<Producer>& stages,
                                            ptx::TileDescriptor x, auto read_scales) {
  using Shape = typename Producer::Shape;
  constexpr int kStepWgmmas = Shape::kK / ptx::kWgmmaRowBytes;
  constexpr int kChunkWgmmas = kStepWgmmas / kChunks;

  const uint32_t stage = stages.stage();
  float partials[kChunks][kCount];
  ptx::wgmma_fence();
#pragma unroll
  for (int i = 0; i < kStepWgmmas; ++i) {
    ptx::wgmma<Shape::kM, Shape::kAType, Shape::kBType>(partials[i / kChunkWgmmas],
                                                        stages.a().moved(i * ptx::kWgmmaRowBytes),
                                                        stages.x_slice(x, i), i % kChunkWgmmas > 0);
  }
  ptx::wgmma_commit();
  const auto scales = read_scales();
  stages.move_to_next();
  ptx::wgmma_wait<0>();
  stages.release(stage);
  promote_step(acc, partials, scales);
}

template <typename Producer, typename Scales>
class SwapABPromotingMainloop : public MainloopBase<Scales> {
  using Shape = typename Producer::Shape;
  using Accumulators = typename Shape::Accumulators;

 public:
  static constexpr bool kIsBankSensitive = true;

  __device__ SwapABPromotingMainloop(const Params& params, Shared<Producer> stages,
                                     typename MainloopBase<Scales>::State& state, uint32_t warp)
      : stages_(params, stages, warp), scales_(state.scales, warp) {}

  __device__ void run(Accumulators& acc, const WorkTile& tile) {
    const uint32_t steps = tile.k_steps();
#pragma unroll 1
    for (uint32_t step = 0; step < steps; ++step) {
      multiply_and_promote<Scales::kChunks>(acc, stages_, stages_.b(), [&] {
        return scales_.read(step, steps, stages_.x_scales(stages_.stage()));
      });
    }
  }

  __device__ auto row_scales() const { return stages_.row_scales(); }

 private:
  StageReader<Producer> stages_;
  typename Scales::StepReader scales_;
};

}  // namespace mirgemm::sm90
