// How scales that vary along K lie in shared memory. They arrive in scale tiles, each of which
// covers several K steps of one output tile. Plain C++, so that the planner sees these numbers too.
#pragma once

#include <algorithm>
#include <numeric>

#include "sm90/geometry.h"

namespace mirgemm::sm90 {

inline constexpr int kScaleStages = 2;

// The K steps in a tile of block scales. Eight float32 scales fill a 32-byte sector of memory.
inline constexpr int kScaleTileSteps = 8;

// The K steps in a tile of column scales.
inline constexpr int kColumnScaleTileSteps = 4;

// A tile of fine-grained scales is made of scale fragments, which a warp fetches in one go.
inline constexpr int kScaleFragmentRows = 16;
inline constexpr int kScaleFragmentChunks = 8;

struct ScaleLayout {
  constexpr ScaleLayout(const Kernel& kernel, const Geometry& geometry)
      : segment_rows(segment_rows_of(kernel)),
        offsets(std::max(segment_rows / std::gcd(kernel.tile.n, segment_rows), 1)),
        segments(ceil_div(segment_rows - (segment_rows / offsets) + kernel.tile.n, segment_rows)),
        x_rows(is_fp8(kernel.x) && !kernel.quantizes() ? kernel.tile.m : 0),
        chunk_k(kernel.chunk_k()),
        x_groups(x_rows / kScaleFragmentRows),
        w_groups(ceil_div(segments, kScaleFragmentRows)),
        tile_chunks(kScaleFragmentChunks * fragments_along_k(geometry)),
        bytes(kernel.scales_in_loop() ? kScaleStages * tile_scales(kernel) * kFloatBytes : 0) {}

  // A segment is a run of rows of w that the mainloop gives one scale. A tile can start at
  // `offsets` different places within a segment, and reaches into at most `segments` of them.
  int segment_rows;
  int offsets;
  int segments;
  int x_rows;  // that have scales in memory

  // Fine-grained scales hold for a chunk of K. Their tile has this many groups of 16 rows or
  // segments of each operand, by this many chunks.
  int chunk_k;
  int x_groups;
  int w_groups;
  int tile_chunks;

  int bytes;

 private:
  // Each segment costs two multiplications in each K step, so a tile has at most three. With
  // swap-AB, each warp has rows of w of its own, and needs only their one scale.
  static constexpr int segment_rows_of(const Kernel& kernel) {
    constexpr int kUsualBlock = 128;
    if (kernel.is_fine()) return kernel.grain.w_rows;
    if (kernel.w_is_transposed) return kernel.tile.n;
    if (kernel.swaps_ab()) return kWarpRows;
    const int aligned = std::gcd(kernel.out_cols(), kUsualBlock);
    return kernel.tile.n <= 3 * aligned || !kernel.scales_in_loop() ? aligned : kUsualBlock;
  }

  // The scale warps hold a whole scale tile in registers while it is on its way. They have fewer
  // registers beside several consumer warpgroups.
  [[nodiscard]] constexpr int fragments_along_k(const Geometry& geometry) const {
    const int most = (geometry.warpgroups() > 1 ? 12 : 20) / std::max(x_groups + w_groups, 1);
    return most >= 4 ? 4 : std::clamp(most, 1, 2);
  }

  [[nodiscard]] constexpr int tile_scales(const Kernel& kernel) const {
    if (kernel.is_fine()) return (x_groups + w_groups) * kScaleFragmentRows * tile_chunks;
    if (kernel.w_is_transposed) return kColumnScaleTileSteps * kernel.tile.k;
    return kScaleTileSteps * (x_rows + round_up(segments, 4));
  }
};

}  // namespace mirgemm::sm90
