// TMA descriptors.
#pragma once

#include <cuda.h>

#include "core/operand.h"

namespace mirgemm::sm90 {

// Matrices with aligned rows, an aligned distance apart.
struct MatrixStack {
  Matrix first;
  int64_t count = 1;
  int64_t pitch_bytes = kVectorBytes;
  bool rounds_to_tf32 = false;  // as they are loaded; wgmma itself would cut the low bits off
};

// Loads give zeros beyond the edges of a matrix, and stores stop there.

// Tiles of `rows` x `row_bytes` (64 or 128), swizzled in shared memory.
CUtensorMap map_swizzled_tiles(const MatrixStack& stack, int rows, int row_bytes);

// Tiles that are row-major in shared memory.
CUtensorMap map_plain_tiles(const MatrixStack& stack, int rows, int cols);

}  // namespace mirgemm::sm90
