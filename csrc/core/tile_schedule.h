// The order in which a kernel visits the tiles of its output.
#pragma once

#include <cstdint>

#include "core/math.h"

namespace mirgemm {

struct TileIndex {
  uint32_t m;
  uint32_t n;
  uint32_t batch;
};

// Tiles are walked in horizontal bands, down each column of a band before the next. Blocks that
// run at the same time then share a few columns of w and one band of x, which stay in L2. Every
// other band runs right to left, and so starts on the weights that the last one ended on. Batches
// follow one another.
struct TileSchedule {
  uint32_t tiles_m = 0;
  uint32_t tiles_n = 0;
  uint32_t band_tiles = 1;
  uint32_t batches = 1;

  // Bands of equal height, about kBandRows.
  static MIRGEMM_HD constexpr TileSchedule cover(int64_t m, int64_t n, int tile_m, int tile_n,
                                                 int64_t batches = 1) {
    constexpr int kBandRows = 2048;
    const int64_t tiles_m = ceil_div(m, tile_m);
    return {.tiles_m = static_cast<uint32_t>(tiles_m),
            .tiles_n = static_cast<uint32_t>(ceil_div(n, tile_n)),
            .band_tiles = static_cast<uint32_t>(ceil_div(tiles_m, ceil_div(m, kBandRows))),
            .batches = static_cast<uint32_t>(batches)};
  }

  // An output that fits in memory has fewer than 2^31 tiles.
  [[nodiscard]] MIRGEMM_HD constexpr uint32_t size() const { return batches * tiles_m * tiles_n; }

  // The same for an output of any size, as meta tensors can ask for.
  [[nodiscard]] constexpr int64_t count() const { return int64_t{batches} * tiles_m * tiles_n; }

  [[nodiscard]] MIRGEMM_HD constexpr TileIndex operator[](uint32_t index) const {
    const uint32_t batch = batches > 1 ? index / (tiles_m * tiles_n) : 0;
    index -= batch * tiles_m * tiles_n;
    const uint32_t band = index / (band_tiles * tiles_n);
    const uint32_t top = band * band_tiles;
    const uint32_t within = index - (top * tiles_n);
    const uint32_t height = tiles_m - top < band_tiles ? tiles_m - top : band_tiles;
    const uint32_t column = within / height;
    return {.m = top + (within % height),
            .n = band % 2 == 0 ? column : tiles_n - 1 - column,
            .batch = batch};
  }
};

}  // namespace mirgemm
