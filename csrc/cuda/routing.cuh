// The tiles of a grouped product, as only the GPU can know them.
//
// Each expert's rows are cut into tiles from its own first row on, so an empty expert has none.
// Experts follow one another, each in the order of a dense product.
#pragma once

#include "core/operand.h"
#include "core/routing.h"
#include "core/tile_schedule.h"
#include "core/work_tile.h"
#include "ptx/warp.cuh"

namespace mirgemm::gpu {

__device__ inline uint32_t clamped_offset(const Routing& routing, uint32_t expert, uint32_t rows) {
  if (expert >= routing.experts) return 0;
  return min(max(routing.offset(expert), int64_t{0}), int64_t{rows});
}

// The rows that have an expert. For a whole warp, whose loads are all in flight together.
__device__ inline uint32_t routed_rows(const Routing& routing, uint32_t rows) {
  uint32_t end = 0;
#pragma unroll 4
  for (uint32_t expert = ptx::lane_index(); expert < routing.experts; expert += ptx::kWarpSize) {
    end = max(end, clamped_offset(routing, expert, rows));
  }
  return __reduce_max_sync(ptx::kAllLanes, end);
}

// One of `threads` equal shares of clearing y from element `begin` to `end`.
__device__ inline void clear(const Output& y, int64_t begin, int64_t end, int64_t thread,
                             int64_t threads) {
  constexpr int kVectorUnits = kVectorBytes / sizeof(uint16_t);
  auto* units = static_cast<uint16_t*>(y.data);
  begin *= bytes_of(y.dtype) / sizeof *units;
  end *= bytes_of(y.dtype) / sizeof *units;
#pragma unroll 1
  for (int64_t first = (begin / kVectorUnits + thread) * kVectorUnits; first < end;
       first += threads * kVectorUnits) {
    if (first >= begin && first + kVectorUnits <= end) {
      *reinterpret_cast<uint4*>(units + first) = {};
    } else {
#pragma unroll 1
      for (int64_t i = max(first, begin); i < min(first + kVectorUnits, end); ++i) units[i] = 0;
    }
  }
}

// Finds tiles by their index. A warp goes through the experts 32 at a time, one in each lane.
template <int kTileM, int kTileN>
class ExpertScan {
 public:
  __device__ ExpertScan(const Routing& routing, uint32_t m, uint32_t n)
      : routing_(routing), m_(m), n_(n) {}

  // For all lanes, with an index that is no smaller than the last.
  __device__ OutputTile find(uint32_t index) {
    const uint32_t tiles_n = ceil_div(n_, kTileN);
    const uint32_t tile_row = index / tiles_n;
    uint32_t later_lanes;
    while ((later_lanes = __ballot_sync(ptx::kAllLanes, tile_row < tile_rows_end_)) == 0) {
      if (next_expert_ >= routing_.experts) return {};
      take_next_experts();
    }
    const uint32_t lane = __ffs(later_lanes) - 1;
    const uint32_t begin = from_lane(row_begin_, lane);
    const uint32_t end = from_lane(row_end_, lane);
    const auto schedule = TileSchedule::cover(end - begin, n_, kTileM, kTileN);
    const TileOrder<uint32_t> tiles(schedule);
    const TileIndex tile =
        tiles[index - (from_lane(tile_rows_end_, lane) - schedule.tiles_m) * tiles_n];
    return {.row = begin + tile.m * kTileM,
            .col = tile.n * kTileN,
            .expert = next_expert_ - ptx::kWarpSize + lane,
            .row_end = end};
  }

  // Of all experts. For all lanes, once find() has found no tile.
  __device__ uint32_t tiles() const {
    return from_lane(tile_rows_end_, kLastLane) * ceil_div(n_, kTileN);
  }

 private:
  static constexpr uint32_t kLastLane = ptx::kWarpSize - 1;

  __device__ static uint32_t from_lane(uint32_t value, uint32_t lane) {
    return __shfl_sync(ptx::kAllLanes, value, lane);
  }

  __device__ void take_next_experts() {
    const uint32_t rows_before = from_lane(row_end_, kLastLane);
    const uint32_t tile_rows_before = from_lane(tile_rows_end_, kLastLane);
    const uint32_t offset = clamped_offset(routing_, next_expert_ + ptx::lane_index(), m_);
    row_end_ =
        ptx::scan_lanes(max(offset, rows_before), [](uint32_t a, uint32_t b) { return max(a, b); });
    row_begin_ = __shfl_up_sync(ptx::kAllLanes, row_end_, 1);
    if (ptx::lane_index() == 0) row_begin_ = rows_before;
    tile_rows_end_ =
        tile_rows_before + ptx::scan_lanes(ceil_div(row_end_ - row_begin_, kTileM),
                                           [](uint32_t a, uint32_t b) { return a + b; });
    next_expert_ += ptx::kWarpSize;
  }

  const Routing& routing_;
  uint32_t m_;
  uint32_t n_;
  uint32_t next_expert_ = 0;

  // Of this lane's expert. Rows of tiles are counted through all experts.
  uint32_t row_begin_ = 0;
  uint32_t row_end_ = 0;
  uint32_t tile_rows_end_ = 0;
};

}  // namespace mirgemm::gpu
