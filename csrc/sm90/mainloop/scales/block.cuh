// Block scales: one for each K step and each row of x, and for each K step and segment of w. The
// scale warps pass them to the consumers as plain floats, through a pipeline of scale tiles that
// each cover 8 steps. none.cuh describes the interface.
#pragma once

#include "sm90/mainloop/scales/block_loader.cuh"
#include "sm90/mainloop/scales/block_reader.cuh"

namespace mirgemm::sm90 {

template <typename TileShape, ScaleLayout kLayout>
struct BlockScales {
  using Shape = TileShape;

  static constexpr bool kExist = true;
  static constexpr int kLoaderRegisters = 40;
  static constexpr int kChunks = 1;
  static constexpr int kTileSteps = kScaleTileSteps;
  static constexpr int kSegments = kLayout.segments;
  static constexpr int kSegmentRows = kLayout.segment_rows;
  static constexpr int kOffsets = kLayout.offsets;
  static constexpr int kXScales = kLayout.x_rows * kScaleTileSteps;  // in a scale tile

  struct alignas(kVectorBytes) StepOfW {
    float segments[kSegments];
  };

  struct State {
    float x[std::max(kScaleStages * kXScales, 4)];  // in a ScaleOrder; TMA may write it
    StepOfW w[kScaleStages * kScaleTileSteps];
    uint32_t offsets[kScaleStages];  // which of the kOffsets the output tile starts at
    PipelineBarriers<kScaleStages> barriers;
  };

  __device__ static void init(State& state, uint32_t loader_threads) {
    state.barriers.init(loader_threads, Shape::kConsumerThreads);
  }

  template <int kThreads>
  using Loader = BlockScaleLoader<BlockScales, kThreads>;

  template <int kCols>
  using Reader = std::conditional_t<Shape::kSwapAB, SwapABBlockScaleReader<BlockScales>,
                                    BlockScaleReader<BlockScales>>;

  using StepScales = BlockStepScales<Shape>;
  using StepReader = BlockStepReader<BlockScales>;
};

}  // namespace mirgemm::sm90
