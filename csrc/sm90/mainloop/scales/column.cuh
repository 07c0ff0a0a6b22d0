// Column scales: one for each value of K, which all of a tile's rows of w share. That is what row
// scales become when a weight is transposed, and blocks of any width fit it too. none.cuh describes
// the interface.
#pragma once

#include "ptx/wgmma.cuh"
#include "sm90/mainloop/scales/layout.h"
#include "sm90/part.cuh"

namespace mirgemm::sm90 {

template <typename Shape>
struct ColumnScales {
  static constexpr bool kExist = true;
  static constexpr int kLoaderRegisters = 40;
  static constexpr int kChunkK = Shape::kWgmmaK;
  static constexpr int kChunks = Shape::kK / kChunkK;
  static constexpr int kTileSteps = kColumnScaleTileSteps;
  static constexpr int kTileScales = kTileSteps * Shape::kK;

  struct State {
    // Within a chunk, the four that a thread needs are neighbours.
    alignas(float4) float tiles[kScaleStages][kTileScales];
    PipelineBarriers<kScaleStages> barriers;
  };

  __device__ static void init(State& state, uint32_t loader_threads) {
    state.barriers.init(loader_threads, Shape::kConsumerThreads);
  }

  template <int kThreads>
  class Loader {
   public:
    __device__ Loader(const Params& params, State& state, uint32_t thread)
        : params_(params), state_(state), pipeline_(state.barriers), thread_(thread) {}

    __device__ void load(const WorkTile& tile) {
      constexpr int kPasses = ceil_div(kTileScales, kThreads);
      const gpu::ScaleReader& scales = params_.weights[0].scales.loop;
#pragma unroll 1
      for (uint32_t step = tile.k_begin; step < tile.k_end; step += kTileSteps) {
        float values[kPasses];
        const auto place_of = [&](int pass) {
          const uint32_t col = step * Shape::kK + column_at(thread_ + pass * kThreads);
          return gpu::Place{.row = tile.col, .col = min(col, params_.k - 1)};
        };
        scales.decode(scales.template fetch_each<kPasses>(/*expert=*/0, place_of), values);
        pipeline_.producer_acquire();
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          const uint32_t at = thread_ + pass * kThreads;
          if (at < kTileScales) state_.tiles[pipeline_.stage()][at] = values[pass];
        }
        pipeline_.producer_commit();
      }
    }

   private:
    // In a chunk, thread t of a quad has columns 2t, 2t + 1, 2t + 8 and 2t + 9.
    __device__ static uint32_t column_at(uint32_t at) {
      return at / kChunkK * kChunkK + at / 4 % 4 * 2 + at / 2 % 2 * 8 + at % 2;
    }

    const Params& params_;
    State& state_;
    PipelineState<kScaleStages> pipeline_;
    uint32_t thread_;
  };

  struct StepScales {
    __device__ float4 of_weights(int chunk) const { return chunks[chunk]; }

    float4 chunks[kChunks];
  };

  class StepReader {
   public:
    static constexpr bool kReadsBeyond = false;

    __device__ StepReader(State& state, uint32_t /*warp*/)
        : state_(state), pipeline_(state.barriers) {}

    __device__ StepScales read(uint32_t step, uint32_t steps, NotComputed /*x_scales*/) {
      if (step % kTileSteps == 0) pipeline_.consumer_wait();
      const float* of_step = state_.tiles[pipeline_.stage()] + step % kTileSteps * Shape::kK;
      StepScales scales;
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        scales.chunks[chunk] =
            reinterpret_cast<const float4*>(of_step + chunk * kChunkK)[ptx::lane_index() % 4];
      }
      if (step % kTileSteps == kTileSteps - 1 || step + 1 == steps) pipeline_.consumer_release();
      return scales;
    }

   private:
    State& state_;
    PipelineState<kScaleStages> pipeline_;
  };
};

}  // namespace mirgemm::sm90
