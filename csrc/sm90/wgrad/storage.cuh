// What the roles of the wgrad kernel share: its parameters and its shared memory.
#pragma once

#include <cuda.h>

#include "cuda/counter.h"
#include "sm90/geometry.h"
#include "sm90/pipeline.cuh"
#include "sm90/wgrad.h"

namespace mirgemm::sm90::wgrad_kernel {

inline constexpr int kConsumerWarps = kWgradTileM / kWarpRows;

// A fourth stage gains more than staging memory for a whole tile would, even with few K steps.
inline constexpr int kStages = 4;

// A consumer warpgroup has half of the tile's columns, and takes its rows in passes of 64.
inline constexpr int kWarpgroupCols = kWgradTileN / 2;
inline constexpr int kPasses = kWgradTileM / (kWarpgroupWarps * kWarpRows);

// Of a consumer thread. Each pass's are laid out as ptx::wgmma's.
using PassAccumulators = float[kWarpgroupCols / 2];
using Accumulators = PassAccumulators[kPasses];

// Where a consumer warp's accumulators lie in the tile.
__device__ inline uint32_t first_row_of(uint32_t warp, int pass) {
  return (pass * kWarpgroupWarps + warp % kWarpgroupWarps) * kWarpRows;
}

__device__ inline uint32_t first_col_of(uint32_t warp) {
  return warp / kWarpgroupWarps * kWarpgroupCols;
}

struct Params {
  CUtensorMap grad;  // a tile's rows
  CUtensorMap x;     // the half of a tile's rows that each block of a pair loads
  CUtensorMap y;     // a panel
  WgradProblem problem;
  TileOrder<> tiles;  // of pairs
  gpu::Counter* tile_counter;
};

// The tile that a stage belongs to. If it has no steps, it takes one stage that holds nothing else.
struct alignas(kVectorBytes) Work {
  static constexpr int kNoTile = -1;

  uint32_t row;
  uint32_t col;
  uint32_t expert;
  int steps;
};

// The scales of x lie in groups of 16, in the order in which a consumer's lanes want them: lane j
// of a row finds those of its columns 2j + 1, 2j, 2j + 9 and 2j + 8 in vector j. Odd columns come
// first, as that puts a scale in the other register bank than the accumulators that it multiplies.
inline constexpr int kGroupCols = 16;

__device__ inline uint32_t place_of_scale(uint32_t col) {
  return col / kGroupCols * kGroupCols + col % 8 / 2 * 4 + col / 8 % 2 * 2 + (col + 1) % 2;
}

struct alignas(kAtomBytes) Storage {
  struct Codes {
    uint8_t grad[kWgradTileM * kStepRows];
    uint8_t x[kWgradPair][kWgradTileN / kWgradPair * kStepRows];
  };

  struct Extras {
    Work work;
    float grad_scales[kWgradTileM];
    float x_scales[kWgradTileN];
  };

  // A producer cannot be more than all stages ahead of its peer, and each tile takes one or more.
  static constexpr int kQueuedTiles = kStages + 2;

  Codes codes[kStages];
  uint8_t staging[kConsumerWarps][kWarpRows * kSwizzleBytes];
  Extras extras[kStages];
  PipelineBarriers<kStages> barriers;
  uint64_t tile_is_drawn[kQueuedTiles];
  uint32_t drawn_tiles[kQueuedTiles];
};

}  // namespace mirgemm::sm90::wgrad_kernel
