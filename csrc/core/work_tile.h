// The unit of work of a GPU kernel.
#pragma once

#include <cstdint>

#include "core/math.h"

namespace mirgemm {

// Where a tile lies in y.
struct OutputTile {
  uint32_t row = 0;  // its first, within its matrix
  uint32_t col = 0;
  uint32_t batch = 0;
  uint32_t expert = 0;
  uint32_t weight = 0;   // among those that share x, each of which has a y of its own
  uint32_t row_end = 0;  // of the matrix or the expert; 0 stands for no tile
};

// What a tile scheduler hands out: a tile, and the K steps of it that one block computes.
struct WorkTile : OutputTile {
  uint32_t k_begin = 0;
  uint32_t k_end = 0;

  [[nodiscard]] MIRGEMM_HD constexpr uint32_t k_steps() const { return k_end - k_begin; }
};

}  // namespace mirgemm
