// Where a block's tile lies.
#pragma once

#include <cstdint>

namespace mirgemm {

struct WorkTile {
  uint32_t row = 0;  // the tile's first, in its matrix of y
  uint32_t col = 0;
  uint32_t batch = 0;
  uint32_t expert = 0;
  uint32_t row_end = 0;  // of the matrix or the expert; 0 if there is no such tile
};

}  // namespace mirgemm
