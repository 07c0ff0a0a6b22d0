// TMA descriptors.
#pragma once

#include <cuda.h>

#include "core/operand.h"

namespace mirgemm::sm90 {

// Both take a matrix with aligned rows. Loads give zeros beyond its edges, and stores stop there.

// Tiles of `rows` x `row_bytes` (64 or 128), swizzled in shared memory.
CUtensorMap map_swizzled_tiles(const Matrix& matrix, int rows, int row_bytes);

// Tiles that are row-major in shared memory.
CUtensorMap map_plain_tiles(const Matrix& matrix, int rows, int cols);

}  // namespace mirgemm::sm90
