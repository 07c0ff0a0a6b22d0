// What Gemm asks of a mainloop, with the answers of one that has only scales in shared memory.
//
// A mainloop also has a constructor (params, the producer's shared memory, its own State, warp),
// and run(accumulators, work tile), which adds the tile's products to the accumulators.
#pragma once

#include "sm90/mainloop/layout.h"
#include "sm90/producer/stage_reader.cuh"

namespace mirgemm::sm90 {

template <typename MainloopScales>
struct MainloopBase {
  using Scales = MainloopScales;

  static constexpr int kHelperWarps = 0;  // that call help(), and read the stages too

  // It has skip(work tile), for a warpgroup that has no rows of x in the tile.
  static constexpr bool kCanSkip = false;

  // It has start(), which begins the next work tile before that is known. run() goes on from there,
  // and anything else must follow cancel().
  static constexpr bool kOverlapsEpilogue = false;

  // Its promotions slow down if an accumulator and its partial one share a register bank. The way
  // in which the epilogue stores the accumulators decides that.
  static constexpr bool kIsBankSensitive = false;

  struct State {
    typename Scales::State scales;
  };

  __device__ static void init(State& state, uint32_t loader_threads) {
    Scales::init(state.scales, loader_threads);
  }

  // After run(), for the epilogue: the scales of x's rows, if this kernel computes them.
  __device__ static NotComputed row_scales() { return {}; }
};

}  // namespace mirgemm::sm90
