// For a mainloop that applies no scales. block.cuh, fine.cuh and column.cuh have the same
// interface, which is described here.
#pragma once

#include "sm90/mainloop/scales/layout.h"
#include "sm90/part.cuh"

namespace mirgemm::sm90 {

template <typename Shape>
struct NoScales {
  static constexpr bool kExist = false;
  static constexpr int kLoaderRegisters = 40;  // that a thread of the scale warps needs
  static constexpr int kChunks = 1;            // parts of a K step that have scales of their own
  static constexpr int kTileSteps = 0;         // K steps in a scale tile
  static constexpr int kSegments = 1;          // these three are as in ScaleLayout
  static constexpr int kSegmentRows = 0;
  static constexpr int kOffsets = 1;

  struct State {};

  __device__ static void init(State& /*state*/, uint32_t /*loader_threads*/) {}

  // For the scale warps.
  template <int kThreads>
  struct Loader {
    __device__ static void prefetch(const Params&, const WorkTile& /*first*/, uint32_t /*thread*/) {
    }
    __device__ Loader(const Params&, State&, uint32_t /*thread*/) {}
    __device__ void load(const WorkTile&) {}
  };

  // For a consumer whose rows are x's, and that promotes kCols columns at a time. It keeps what the
  // next promotions need in registers.
  template <int kCols>
  struct Reader {
    // A span of K steps may cover several scale tiles, and not only one.
    static constexpr bool kCanReach = true;

    __device__ Reader(const Params&, State&, uint32_t /*warp*/) {}

    // Around each span.
    __device__ void open(uint32_t /*steps*/) {}
    __device__ void close() {}

    // Before a step is fetched, if it may be the first of a scale tile. The span has this many
    // `left`, with that step.
    __device__ void reach(uint32_t /*left*/) {}

    // For each K step in turn: some time before it begins, as its first wgmmas run, and at its end.
    // Unless its span `has_more` steps, the same may be fetched again.
    __device__ void fetch_step(bool /*has_more*/) {}
    __device__ void begin_step() {}
    __device__ void end_step() {}

    // In each pass of a step, while its wgmmas run.
    __device__ void begin_pass(int /*chunk*/, int /*first_col*/) {}

    // `at` counts a thread's accumulators, and `i` those of this pass. The tile starts kOffset rows
    // into its first segment.
    template <int kOffset>
    __device__ void promote(float& acc, float partial, int /*at*/, int /*i*/) const {
      acc += partial;
    }
  };

  // The scales of one K step, for a consumer whose rows are w's, or whose tile has one segment.
  struct StepScales {
    __device__ void promote(float& acc, float partial, int /*chunk*/, int /*i*/) const {
      acc += partial;
    }

    // Of the thread's two rows of w, or if w is transposed, of its four columns.
    __device__ float2 of_weights(int /*chunk*/) const { return {}; }
  };

  struct StepReader {
    static constexpr bool kReadsBeyond = true;  // the step after the last may be read too

    __device__ StepReader(State&, uint32_t /*warp*/) {}

    // For each of a work tile's steps in turn, counted from 0.
    __device__ StepScales read(uint32_t /*step*/, uint32_t /*steps*/, auto /*x_scales*/) {
      return {};
    }
  };
};

}  // namespace mirgemm::sm90
