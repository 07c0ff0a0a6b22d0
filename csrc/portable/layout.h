// Shared-memory needs of the portable kernels. Plain C++, for the planner.
#pragma once

#include "plan/kernel.h"

namespace mirgemm::portable {

// The least K that the mma kernel can give a scale of its own.
inline constexpr int kChunkK = 32;

constexpr int mma_shared_bytes(const Kernel& kernel) {
  constexpr int kFloatBytes = 4;
  const Tile& tile = kernel.tile;
  const int scales = kernel.scaling == Scaling::k_loop ? tile.k / kChunkK * (tile.m + tile.n) : 0;
  const int stage_bytes =
      ((tile.m * bytes_of(kernel.x) + tile.n) * tile.k) + (scales * kFloatBytes);
  return (kernel.stages * stage_bytes) + ((tile.m + (2 * tile.n)) * kFloatBytes);
}

// One tile of partial sums for each warp. Rows are padded by 4 floats against bank conflicts.
constexpr int stream_pitch(const Kernel& kernel) { return kernel.tile.n + 4; }

constexpr int stream_shared_bytes(const Kernel& kernel) {
  constexpr int kFloatBytes = 4;
  return kernel.warps * kernel.tile.m * stream_pitch(kernel) * kFloatBytes;
}

}  // namespace mirgemm::portable
