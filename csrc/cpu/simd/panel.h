// fp8_mm for many rows of x, where the time goes into multiplying.
//
// Each thread computes whole tiles of y, so threads share nothing. For each kPanelDepth of K it
// decodes a panel of w (second-level cache), and passes strips of x (first-level cache) over it,
// adding to the tile's float sums. Whatever the tiling, an output is the same chain of operations,
// so its bits depend on its own rows of x and w alone.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/math.h"
#include "core/operand.h"
#include "core/problem.h"
#include "core/runtime.h"
#include "cpu/simd/epilogue.h"
#include "cpu/simd/pack.h"
#include "cpu/simd/primitives.h"
#include "cpu/simd/rows.h"
#include "cpu/simd/target.h"
#include "cpu/simd/vector.h"
#include "cpu/tiling.h"
#include "cpu/workers.h"

MIRGEMM_TARGET_BEGIN
namespace mirgemm::cpu::MIRGEMM_ISA::panel {

// Each row has two registers of sums, and together they take three quarters of the registers.
inline constexpr int kStripRows = kRegisters * 3 / 8;
// Enough rows that decoding w is a few percent of a tile's time.
inline constexpr int64_t kMaxTileRows = 528;
static_assert(kMaxTileRows % kStripRows == 0);
// To pack a vector of w, and for each row of x that meets it.
inline constexpr double kPackCycles = 7;
inline constexpr double kMultiplyCycles = 0.5;

using XStrip = Strip<kStripRows>;

// Where a strip's sums are, and whether they hold earlier panels' yet.
struct Totals {
  float* data = nullptr;
  int64_t stride = 0;
  bool started = false;
};

// The micro-kernel: `rows` rows of a strip times one sliver. Sums start from zero for every panel,
// which keeps rounding error small when K is long.
template <int kRows>
void multiply_sliver(const XStrip& strip, int64_t rows, const float* sliver, int64_t depth,
                     Totals totals) {
  if constexpr (kRows > 1) {
    if (rows < kRows) {
      multiply_sliver<kRows - 1>(strip, rows, sliver, depth, totals);
      return;
    }
  }
  std::array<Floats, kRows> low{};
  std::array<Floats, kRows> high{};
  MIRGEMM_UNROLL
  for (int m = 0; m < kRows; ++m) {
    prefetch(totals.data + (m * totals.stride));
    prefetch(totals.data + (m * totals.stride) + kLanes);
  }
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k) {
    const Step weights = load_step(sliver + (k * kStep));
    MIRGEMM_UNROLL
    for (int m = 0; m < kRows; ++m) {
      const Floats input = splat(strip.row(m)[k]);
      low[m] = multiply_add(input, weights.low, low[m]);
      high[m] = multiply_add(input, weights.high, high[m]);
    }
  }
  MIRGEMM_UNROLL
  for (int m = 0; m < kRows; ++m) {
    float* to = totals.data + (m * totals.stride);
    const Step earlier = totals.started ? load_step(to) : Step{};
    store_step(to, {.low = earlier.low + low[m], .high = earlier.high + high[m]});
  }
}

// Adds x[rows, ks] times a panel of `slivers` slivers to the totals.
inline void multiply_strip(const Operand& x, Interval rows, Interval ks, const float* panel,
                           int64_t slivers, Totals totals) {
  XStrip strip;
  for (int64_t m = 0; m < rows.size() && ks.size() > 0; ++m)
    decode_row(x, rows.begin + m, ks, strip.row(m));
  // The next strip is asked for a little at a time, so that the requests never fill a queue.
  const int64_t rows_per_sliver = ceil_div(rows.size(), slivers);
  for (int64_t sliver = 0, fetched = 0; sliver < slivers; ++sliver, totals.data += kStep) {
    for (; fetched < std::min(rows.size(), (sliver + 1) * rows_per_sliver); ++fetched) {
      prefetch_row(x.values, rows.end + fetched, ks);
    }
    multiply_sliver<kStripRows>(strip, rows.size(), panel + (sliver * kSliverFloats), ks.size(),
                                totals);
  }
}

// One thread's memory: a panel, then the sums of a tile.
constexpr int64_t workspace_floats(Extent tile) { return (kPanelDepth + tile.rows) * tile.cols; }

inline void multiply_tile(const Problem& problem, Interval rows, Interval cols, float* workspace) {
  const Operand x = loop_operand(problem.x);
  const Operand w = loop_operand(problem.w);
  const Epilogue<kMaxPanelRows> epilogue(problem, cols);
  const int64_t slivers = ceil_div(cols.size(), kStep);
  const int64_t stride = slivers * kStep;
  float* panel = workspace;
  float* sums = workspace + (slivers * kSliverFloats);

  // K = 0 takes one empty panel, which leaves zeros for the epilogue.
  for (int64_t k = 0; k == 0 || k < problem.k(); k += kPanelDepth) {
    const Interval ks = Interval{.end = problem.k()}.piece(k, kPanelDepth);
    if (ks.size() > 0) pack(w, cols, ks, panel);
    for (int64_t row = rows.begin; row < rows.end; row += kStripRows) {
      const Interval strip_rows = rows.piece(row, kStripRows);
      const Totals totals{
          .data = sums + ((row - rows.begin) * stride), .stride = stride, .started = k > 0};
      multiply_strip(x, strip_rows, ks, panel, slivers, totals);
      if (ks.end < problem.k()) continue;
      for (int64_t m = 0; m < strip_rows.size(); ++m)
        epilogue.write_row(row + m, totals.data + (m * stride));
    }
  }
}

inline void multiply(const Problem& problem, Runtime& runtime) {
  const double cycles = static_cast<double>(problem.n() * (problem.k() + 1)) / kLanes *
                        (kPackCycles + (kMultiplyCycles * static_cast<double>(problem.m())));
  const int64_t wanted = workers_for(cycles, runtime);
  const Tiling tiling =
      choose_tiling({.rows = problem.m(), .cols = problem.n()}, {.rows = kStripRows, .cols = kStep},
                    {.rows = kMaxTileRows, .cols = kMaxPanelRows}, wanted);
  const int64_t workers = std::min(wanted, tiling.count());
  const int64_t floats = workspace_floats(tiling.tile);
  auto* workspaces =
      static_cast<float*>(runtime.scratch(workers * floats * int64_t{sizeof(float)}));
  share_out(runtime, workers, tiling.count(), [&](int64_t worker, Interval tiles) {
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
      multiply_tile(problem, tiling.rows_of(tile), tiling.cols_of(tile),
                    workspaces + (worker * floats));
    }
  });
}

}  // namespace mirgemm::cpu::MIRGEMM_ISA::panel
MIRGEMM_TARGET_END
