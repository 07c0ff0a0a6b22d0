#include "cpu/tiling.h"

#include <cstdint>

#include "core/math.h"
#include "cpu/workers.h"

namespace mirgemm::cpu {
namespace {

// Every tile decodes its own operands. These are the costs of one element, in multiply-adds.
constexpr int64_t kDecodeXCost = 8;
constexpr int64_t kDecodeWCost = 20;

// For each column of K.
int64_t busiest_worker_cost(const Tiling& tiling, int64_t workers) {
  const auto [rows, cols] = tiling.tile;
  const int64_t tile_cost = (rows * cols) + (rows * kDecodeXCost) + (cols * kDecodeWCost);
  return ceil_div(tiling.count(), workers) * tile_cost;
}

}  // namespace

Tiling Tiling::cover(Extent y, Extent tile) {
  return {.y = y,
          .tile = tile,
          .grid = {.rows = ceil_div(y.rows, tile.rows), .cols = ceil_div(y.cols, tile.cols)}};
}

Interval Tiling::rows_of(int64_t index) const {
  return Interval{.end = y.rows}.piece(index / grid.cols * tile.rows, tile.rows);
}

Interval Tiling::cols_of(int64_t index) const {
  return Interval{.end = y.cols}.piece(index % grid.cols * tile.cols, tile.cols);
}

Tiling choose_tiling(Extent y, Extent unit, Extent limit, int64_t workers) {
  Tiling best = Tiling::cover(y, unit);
  int64_t best_cost = busiest_worker_cost(best, workers);
  // Cutting the rows more finely than the limit asks can pay where y is narrow.
  const int64_t fewest_down = ceil_div(y.rows, limit.rows);
  for (int64_t down = fewest_down; down < 2 * fewest_down * workers; down *= 2) {
    const int64_t rows = round_up(share_of(y.rows, 0, down).size(), unit.rows);
    for (int64_t cols = unit.cols; cols <= limit.cols; cols += unit.cols) {
      const Tiling candidate = Tiling::cover(y, {.rows = rows, .cols = cols});
      const int64_t cost = busiest_worker_cost(candidate, workers);
      if (cost < best_cost) {
        best = candidate;
        best_cost = cost;
      }
    }
  }
  return best;
}

}  // namespace mirgemm::cpu
