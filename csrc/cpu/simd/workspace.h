// The memory of one of the panel kernel's threads: a panel, the sums of a tile, and for float32
// operands their carries.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/math.h"
#include "core/problem.h"
#include "cpu/simd/pack.h"
#include "cpu/simd/target.h"
#include "cpu/simd/vector.h"
#include "cpu/tiling.h"

MIRGEMM_TARGET_BEGIN
namespace mirgemm::cpu::MIRGEMM_ISA::panel {

// Each row has two registers of sums, and together they take three quarters of the registers.
inline constexpr int kStripRows = kRegisters * 3 / 8;
// Enough rows that decoding w is a few percent of a tile's time.
inline constexpr int64_t kMaxTileRows = 528;
static_assert(kMaxTileRows % kStripRows == 0);
// A workspace that is no larger lives on its thread's stack. The narrowest tiles always can.
inline constexpr int64_t kStackFloats = 16 * 1024;
static_assert(2 * sliver_floats(kPanelDepth) <= kStackFloats);

struct Workspace {
  Workspace(const Problem& problem, Extent tile)
      : keeps_sums(problem.k() > kPanelDepth),
        panel_floats(tile.cols / kStep * sliver_floats(std::min(problem.k(), kPanelDepth))),
        sum_floats((keeps_sums ? tile.rows : kStripRows) * tile.cols),
        carry_floats(keeps_sums && problem.w.values.dtype == DType::f32 ? sum_floats : 0) {}

  [[nodiscard]] int64_t floats() const { return panel_floats + sum_floats + carry_floats; }

  // With a single panel, a strip is finished before the next one starts, and hands on its place.
  bool keeps_sums;
  int64_t panel_floats;
  int64_t sum_floats;
  int64_t carry_floats;
};

// tiled_mm may take twice its inputs' size in scratch memory, and a copy of them takes half of
// that.
inline Extent largest_tile(const Problem& problem, int64_t workers) {
  Extent tile{.rows = std::min(kMaxTileRows, round_up(problem.m(), kStripRows)),
              .cols = std::min(kMaxPanelRows, round_up(problem.n(), kStep))};
  if (problem.has_fp8_weights()) return tile;

  const int64_t rows = (problem.batches * problem.m()) +
                       ((problem.w.batch_stride == 0 ? 1 : problem.batches) * problem.n());
  const int64_t input_bytes = rows * problem.k() * bytes_of(problem.w.values.dtype);
  const int64_t allowed = std::max(kStackFloats, input_bytes / workers / int64_t{sizeof(float)});
  for (Workspace need(problem, tile); need.floats() > allowed; need = Workspace(problem, tile)) {
    if (need.keeps_sums && need.floats() > 2 * need.panel_floats) {
      tile.rows = round_up(tile.rows / 2, kStripRows);
    } else {
      tile.cols = round_up(tile.cols / 2, kStep);
    }
  }
  return tile;
}

}  // namespace mirgemm::cpu::MIRGEMM_ISA::panel
MIRGEMM_TARGET_END
