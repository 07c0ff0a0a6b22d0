// The one tile that a block of a portable kernel takes.
#pragma once

#include "cuda/routing.cuh"
#include "portable/params.h"

namespace mirgemm::portable {

// With a routing, there are blocks for the most tiles that it could have. Some find none, and all
// clear a share of the rows that have no expert.
template <typename C>
__device__ inline OutputTile start_block(const Params& params) {
  if (!is_fp8(C::kWType) || !params.routing.exists()) {
    const TileIndex index = params.tiles[blockIdx.x];
    return {.row = index.m * C::kTileM,
            .col = index.n * C::kTileN,
            .batch = index.batch,
            .row_end = params.m};
  }
  if (!params.routing.skips_unrouted) {
    gpu::clear(params.y, params.y_index(0, gpu::routed_rows(params.routing, params.m), 0),
               params.y_index(0, params.m, 0), int64_t{blockIdx.x} * C::kThreads + threadIdx.x,
               int64_t{gridDim.x} * C::kThreads);
  }
  return gpu::ExpertScan<C::kTileM, C::kTileN>(params.routing, params.m, params.n).find(blockIdx.x);
}

// The operands of a tile. x ends where its expert does.
__device__ inline Matrix x_of(const Params& params, const OutputTile& tile) {
  Matrix x = params.x.values_of(tile.batch);
  x.rows = tile.row_end;
  return x;
}

__device__ inline Matrix w_of(const Product& product, const OutputTile& tile) {
  return product.w.values_of(tile.batch + tile.expert);  // one of which is 0
}

}  // namespace mirgemm::portable
