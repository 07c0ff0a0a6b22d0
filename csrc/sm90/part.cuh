// What every part of a Hopper kernel is built on.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "core/work_tile.h"
#include "ptx/warp.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/geometry.h"
#include "sm90/params.h"
#include "sm90/pipeline.cuh"

namespace mirgemm::sm90 {

// A kernel's Geometry as a type.
template <Geometry kGeometry>
struct TileShape {
  static constexpr bool kSwapAB = kGeometry.swaps_ab;
  static constexpr DType kXType = kGeometry.x;
  static constexpr DType kWType = kGeometry.w;
  static constexpr bool kWIsTransposed = kGeometry.w_is_transposed;
  static constexpr DType kAType = kSwapAB ? kWType : kXType;
  static constexpr DType kBType = kSwapAB ? kXType : kWType;
  static constexpr int kM = kGeometry.tile.m;
  static constexpr int kN = kGeometry.tile.n;
  static constexpr int kK = kGeometry.tile.k;
  static constexpr int kWgmmaK = ptx::kWgmmaRowBytes / bytes_of(kXType);
  static constexpr int kAccCols = kGeometry.acc_cols;
  static constexpr int kOutCols = kGeometry.out_cols;
  static constexpr bool kIsGated = kOutCols < kN;
  static constexpr bool kTakesSiblings = kGeometry.takes_siblings;
  static constexpr bool kCanFold = kGeometry.can_fold;
  static constexpr int kConsumerWarps = kGeometry.consumer_warps;
  static constexpr int kConsumerThreads = kConsumerWarps * ptx::kWarpSize;
  static constexpr int kTensorStepCycles = kGeometry.tensor_step_cycles;
  static constexpr int kTilesInFlight = kGeometry.tiles_in_flight;
  static constexpr bool kDrawsTiles = kGeometry.draws_tiles;
  static constexpr int kQueuedTiles = kGeometry.queued_tiles;
  static constexpr bool kPrefetchesScales = kGeometry.prefetches_scales;
  static constexpr int kRegisterPool = kGeometry.register_pool;
  static constexpr int kTileWarps = kConsumerWarps / kTilesInFlight;  // that share one tile

  // A warp tile is a warp's part of one wgmma's result. A warpgroup that has a whole tile to itself
  // covers it with two wgmmas of 64 rows.
  static constexpr int kWarpTiles = kTilesInFlight;
  static constexpr int kAccumulators = kWarpTiles * kAccCols / 2;  // of one thread

  // Both are laid out as ptx::wgmma's.
  using Accumulators = float[kAccumulators];
  using WarpTile = float[kAccCols / 2];

  __device__ static WarpTile& warp_tile(Accumulators& acc, int index) {
    return reinterpret_cast<WarpTile*>(acc)[index];
  }

  // Which weight a tile's y belongs to. Most kernels know that at compile time.
  __device__ static uint32_t weight_of(const OutputTile& tile) {
    return kTakesSiblings ? tile.weight : 0;
  }

  // A parameter at a computed address comes through a cache of its own, which is still cold as the
  // first tile ends. The branch spares the usual call that miss, of some 200 cycles.
  __device__ static Result result_of(const Params& params, const OutputTile& tile) {
    Result y = params.weights[0].y;
    if (weight_of(tile) != 0) [[unlikely]] {
      asm volatile("");
      y = params.weights[tile.weight].y;
    }
    return y;
  }

  struct WeightRow {
    const WeightParams& weight;
    uint32_t row;
  };

  // Where one of a tile's kN rows of w comes from.
  __device__ static WeightRow source_of(const Params& params, const OutputTile& tile,
                                        uint32_t row) {
    if (kIsGated) return {params.weights[row < kOutCols ? 0 : 1], tile.col + row % kOutCols};
    return {params.weights[weight_of(tile)], tile.col + row};
  }
};

// The shared memory of a producer or an epilogue. All parts' swizzled Buffers lie before their
// States, so that aligning them wastes no bytes.
template <typename Part>
struct Shared {
  typename Part::Buffers& buffers;
  typename Part::State& state;
};

// Stands for the scales of x where the producer does not compute them.
struct NotComputed {};

}  // namespace mirgemm::sm90
