// Fine-grained scales, which may change within a K step, or from one row of w to the next. none.cuh
// describes the interface.
//
// A scale tile holds a float for each line and chunk. A line is a row of x or a segment of w, and a
// chunk is the part of a K step for which scales hold. Lines come in groups of 16, those of w
// first. Within a group they lie in the order 0, 8, 1, 9 and so on, so that one vector load gives a
// consumer thread what it needs: lines i and i + 8 of wgmma's operand A, or lines 2j, 2j + 1,
// 2j + 8 and 2j + 9 of operand B.
//
// A scale for every row and 32 of K in both operands costs two instructions for each accumulator. A
// bfloat16 product is about twice as fast, so MXFP8 is widened when there are many rows.
#pragma once

#include "sm90/mainloop/scales/fine_loader.cuh"
#include "sm90/mainloop/scales/fine_reader.cuh"

namespace mirgemm::sm90 {

template <typename TileShape, ScaleLayout kLayout>
struct FineScales {
  using Shape = TileShape;

  static constexpr bool kExist = true;
  static constexpr int kLoaderRegisters = 72;
  static constexpr int kChunkK = kLayout.chunk_k;
  static constexpr int kChunks = Shape::kK / kChunkK;
  static constexpr int kSegments = kLayout.segments;
  static constexpr int kSegmentRows = kLayout.segment_rows;
  static constexpr int kOffsets = 1;
  static constexpr int kXGroups = kLayout.x_groups;
  static constexpr int kWGroups = kLayout.w_groups;
  static constexpr int kTileChunks = kLayout.tile_chunks;
  static constexpr int kTileSteps = kTileChunks / kChunks;
  static_assert(kLayout.offsets == kOffsets);

  struct State {
    float tiles[kScaleStages][kWGroups + kXGroups][kTileChunks][kScaleFragmentRows];
    PipelineBarriers<kScaleStages> barriers;
  };

  __device__ static void init(State& state, uint32_t loader_threads) {
    state.barriers.init(loader_threads, Shape::kConsumerThreads);
  }

  template <int kThreads>
  using Loader = FineScaleLoader<FineScales, kThreads>;

  template <int kCols>
  using Reader = FineScaleReader<FineScales, kCols>;

  using StepScales = FineStepScales<FineScales>;
  using StepReader = FineStepReader<FineScales>;
};

}  // namespace mirgemm::sm90
