// What one TMA store moves from staging memory to y.
#pragma once

#include "ptx/tma.cuh"
#include "sm90/part.cuh"

namespace mirgemm::sm90 {

struct StagedBox {
  const void* source;
  uint32_t row;  // in the tile
  uint32_t col;
};

// For one thread, which then commits it.
template <typename Shape>
__device__ inline void store_box(const Params& params, const OutputTile& tile, const Result& y,
                                 StagedBox box) {
  namespace cp = cuda::ptx;
  // TMA drops what lies beyond y, but a coordinate must not wrap around at 2^31.
  const ptx::Corner corner(min(tile.col + box.col, y.n), min(tile.row + box.row, params.m),
                           tile.batch);
  cp::cp_async_bulk_tensor(cp::space_global, cp::space_shared,
                           &params.maps.y[Shape::weight_of(tile)], corner.coordinates, box.source);
}

}  // namespace mirgemm::sm90
