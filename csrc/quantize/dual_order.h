// The order in which blocks take the tiles of quantize_dual. A block has little else to do, so this
// is simpler than a product's TileOrder.
#pragma once

#include <cstdint>

#include "core/tile_schedule.h"

namespace mirgemm::gpu {

class DualOrder {
 public:
  enum class Way : uint8_t { along_rows, down_strips };

  // Of one tile or more, and fewer than 2^31.
  constexpr DualOrder(const TileSchedule& tiles, Way way)
      : size_(static_cast<uint32_t>(tiles.count())),
        run_(way == Way::along_rows ? tiles.tiles_n : tiles.tiles_m),
        runs_(way == Way::along_rows ? tiles.tiles_m : tiles.tiles_n),
        by_run_(run_),
        by_runs_(runs_),
        way_(way) {}

  [[nodiscard]] MIRGEMM_HD constexpr uint32_t size() const { return size_; }

  // The tiles in one row or strip, and which of those a tile is in, counted through all matrices.
  [[nodiscard]] MIRGEMM_HD constexpr uint32_t run() const { return run_; }
  [[nodiscard]] MIRGEMM_HD constexpr uint32_t run_of(uint32_t number) const {
    return number / by_run_;
  }

  [[nodiscard]] MIRGEMM_HD constexpr TileIndex operator[](uint32_t number) const {
    const uint32_t batch = run_of(number) / by_runs_;
    const uint32_t along = number - (run_of(number) * run_);
    const uint32_t across = run_of(number) - (batch * runs_);
    if (way_ == Way::along_rows) return {.m = across, .n = along, .batch = batch};
    return {.m = along, .n = across, .batch = batch};
  }

 private:
  uint32_t size_;
  uint32_t run_;
  uint32_t runs_;  // in one matrix
  Divisor by_run_;
  Divisor by_runs_;
  Way way_;
};

}  // namespace mirgemm::gpu
