// The order in which a kernel visits the tiles of its output.
#pragma once

#include <cstdint>

#include "core/divisor.h"
#include "core/math.h"

namespace mirgemm {

struct TileIndex {
  uint32_t m;
  uint32_t n;
  uint32_t batch;
};

// The rasterization order. Rows of tiles are taken in raster groups, and a group column by column.
// Blocks that run at the same time then share a few tiles of w and one group's rows of x, which
// stay in L2. Every other group runs right to left, so that it starts on the weights that the group
// before it ended on. Batches follow one another.
struct TileSchedule {
  uint32_t tiles_m = 0;
  uint32_t tiles_n = 0;
  uint32_t raster_height = 1;  // rows of tiles in a raster group
  uint32_t batches = 1;

  // Each tile is a pair's two, one above the other, and the last row has only upper ones. So a pair
  // there takes two of those side by side, and every other place is left out. There is one batch.
  bool is_folded = false;

  // Raster groups get equal heights, of about kRasterRows.
  static MIRGEMM_HD constexpr TileSchedule cover(int64_t m, int64_t n, int tile_m, int tile_n,
                                                 int64_t batches = 1) {
    constexpr int kRasterRows = 2048;
    const int64_t tiles_m = ceil_div(m, tile_m);
    return {.tiles_m = static_cast<uint32_t>(tiles_m),
            .tiles_n = static_cast<uint32_t>(ceil_div(n, tile_n)),
            .raster_height = static_cast<uint32_t>(ceil_div(tiles_m, ceil_div(m, kRasterRows))),
            .batches = static_cast<uint32_t>(batches)};
  }

  // Meta tensors can ask for an output of any size.
  [[nodiscard]] constexpr int64_t count() const {
    return (int64_t{batches} * tiles_m * tiles_n) - (is_folded ? tiles_n / 2 : 0);
  }

  // Of the last raster group.
  [[nodiscard]] MIRGEMM_HD constexpr uint32_t last_height() const {
    return ((tiles_m - 1) % raster_height) + 1;
  }
};

// Finds a schedule's tiles by their index. An output that fits in memory has fewer than 2^31.
//
// A block can load nothing until it has found its first, so the host prepares the divisions. A
// kernel that makes a schedule itself is better off with plain integers as `By`.
template <typename By = Divisor>
class TileOrder {
 public:
  // Of one tile or more.
  MIRGEMM_HD constexpr explicit TileOrder(const TileSchedule& schedule)
      : schedule_(schedule),
        by_batch_(schedule.tiles_m * schedule.tiles_n),
        by_group_(schedule.raster_height * schedule.tiles_n),
        by_height_(schedule.raster_height),
        by_last_height_(schedule.last_height()),
        forward_parity_(schedule.is_folded ? (schedule.tiles_m - 1) / by_height_ % 2 : 0) {}

  // With the places that a fold leaves out.
  [[nodiscard]] MIRGEMM_HD constexpr uint32_t size() const {
    return schedule_.batches * schedule_.tiles_m * schedule_.tiles_n;
  }

  [[nodiscard]] MIRGEMM_HD constexpr TileIndex operator[](uint32_t index) const {
    return at</*kMayHaveBatches=*/true>(index);
  }

  template <bool kMayHaveBatches>
  [[nodiscard]] MIRGEMM_HD constexpr TileIndex at(uint32_t index) const {
    const auto [tiles_m, tiles_n, raster_height, batches, is_folded] = schedule_;
    const uint32_t batch = kMayHaveBatches && batches > 1 ? index / by_batch_ : 0;
    index -= batch * tiles_m * tiles_n;
    const uint32_t group = index / by_group_;
    const uint32_t top = group * raster_height;
    const uint32_t within = index - (top * tiles_n);
    const bool is_last = tiles_m - top <= raster_height;
    const uint32_t column = within / (is_last ? by_last_height_ : by_height_);
    return {.m = top + within - (column * (is_last ? tiles_m - top : raster_height)),
            .n = group % 2 == forward_parity_ ? column : tiles_n - 1 - column,
            .batch = batch};
  }

 private:
  TileSchedule schedule_;
  By by_batch_;
  By by_group_;
  By by_height_;
  By by_last_height_;
  uint32_t forward_parity_;  // of the groups that run left to right, as one with a fold must
};

// What a kernel needs of a schedule that may be folded, besides its TileOrder.
class Fold {
 public:
  constexpr explicit Fold(const TileSchedule& schedule)
      : row_(schedule.is_folded ? schedule.tiles_m - 1 : kNone),
        first_(schedule.is_folded ? (schedule.tiles_m - schedule.last_height()) * schedule.tiles_n
                                  : kNone),
        by_two_columns_((2 * schedule.last_height()) - 1) {}

  [[nodiscard]] MIRGEMM_HD constexpr bool is_at(uint32_t row) const { return row == row_; }

  // Of an index below the schedule's count: whether its TileOrder needs another, and which.
  [[nodiscard]] MIRGEMM_HD constexpr bool moves(uint32_t index) const { return index >= first_; }
  [[nodiscard]] MIRGEMM_HD constexpr uint32_t unfolded(uint32_t index) const {
    return index + ((index - first_) / by_two_columns_);
  }

 private:
  static constexpr uint32_t kNone = UINT32_MAX;

  uint32_t row_;
  uint32_t first_;  // tile of the last raster group
  Divisor by_two_columns_;
};

}  // namespace mirgemm
