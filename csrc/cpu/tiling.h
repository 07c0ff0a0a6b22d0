// Cuts y into the tiles that threads compute.
#pragma once

#include <cstdint>

#include "cpu/workers.h"

namespace mirgemm::cpu {

struct Extent {
  int64_t rows = 0;
  int64_t cols = 0;
};

struct Tiling {
  Extent y;
  Extent tile;
  Extent grid;  // in tiles, which are numbered in row-major order

  static Tiling cover(Extent y, Extent tile);

  [[nodiscard]] int64_t count() const { return grid.rows * grid.cols; }
  [[nodiscard]] Interval rows_of(int64_t index) const;
  [[nodiscard]] Interval cols_of(int64_t index) const;
};

// The tiling with which the last of the panel kernel's `workers` finishes soonest. A tile is a
// multiple of `unit` and no larger than `limit`, which is such a multiple itself.
Tiling choose_tiling(Extent y, Extent unit, Extent limit, int64_t workers);

}  // namespace mirgemm::cpu
