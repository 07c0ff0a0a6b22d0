// A product with many rows of x, where the time goes into multiplying.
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
#include "cpu/cost.h"
#include "cpu/simd/epilogue.h"
#include "cpu/simd/pack.h"
#include "cpu/simd/primitives.h"
#include "cpu/simd/rows.h"
#include "cpu/simd/summation.h"
#include "cpu/simd/target.h"
#include "cpu/simd/vector.h"
#include "cpu/simd/workspace.h"
#include "cpu/tasks.h"
#include "cpu/tiling.h"
#include "cpu/workers.h"
#include "cpu/workload.h"

MIRGEMM_TARGET_BEGIN
namespace mirgemm::cpu::MIRGEMM_ISA::panel {

using XStrip = Strip<kStripRows>;

// Where a strip's sums are, and whether they hold earlier panels' yet.
struct Totals {
  float* data = nullptr;
  int64_t stride = 0;
  int64_t carry_offset = 0;  // from a sum to its carry, or 0 if it has none
  bool started = false;

  [[nodiscard]] float* row(int64_t index) const { return data + (index * stride); }

  MIRGEMM_INLINE void add(float* to, Floats term) const {
    Floats total = started ? load<Floats>(to) : Floats{};
    if (carry_offset == 0) return store(to, total + term);
    Floats carry = started ? load<Floats>(to + carry_offset) : Floats{};
    add_compensated(total, carry, term);
    store(to, total);
    store(to + carry_offset, carry);
  }
};

template <int kRows>
struct SliverSums {
  std::array<Floats, kRows> low{};
  std::array<Floats, kRows> high{};
};

// The micro-kernel: kRows rows of a strip times part of one sliver.
template <int kRows>
MIRGEMM_INLINE SliverSums<kRows> sum_run(const XStrip& strip, const float* sliver, Interval ks) {
  SliverSums<kRows> sums;
#pragma GCC unroll 2
  for (int64_t k = ks.begin; k < ks.end; ++k) {
    const Step weights = load_step(sliver + (k * kStep));
    MIRGEMM_UNROLL
    for (int m = 0; m < kRows; ++m) {
      const Floats input = splat(strip.row(m)[k]);
      sums.low[m] = multiply_add(input, weights.low, sums.low[m]);
      sums.high[m] = multiply_add(input, weights.high, sums.high[m]);
    }
  }
  return sums;
}

// Adds `rows` rows of a strip times one sliver to the totals. Sums start from zero for every
// `run_terms` of K, which keeps rounding error small.
template <int kRows>
void multiply_sliver(const XStrip& strip, int64_t rows, const float* sliver, int64_t depth,
                     int64_t run_terms, Totals totals) {
  if constexpr (kRows > 1) {
    if (rows < kRows) {
      multiply_sliver<kRows - 1>(strip, rows, sliver, depth, run_terms, totals);
      return;
    }
  }
  MIRGEMM_UNROLL
  for (int m = 0; m < kRows; ++m) {
    for (const int64_t offset : {int64_t{0}, totals.carry_offset}) {
      prefetch(totals.row(m) + offset);
      prefetch(totals.row(m) + offset + kLanes);
    }
  }
  SliverSums<kRows> sums;
  for (int64_t k = 0; k < depth; k += run_terms) {
    const auto run = sum_run<kRows>(strip, sliver, Interval{.end = depth}.piece(k, run_terms));
    MIRGEMM_UNROLL
    for (int m = 0; m < kRows; ++m) {
      sums.low[m] += run.low[m];
      sums.high[m] += run.high[m];
    }
  }
  MIRGEMM_UNROLL
  for (int m = 0; m < kRows; ++m) {
    totals.add(totals.row(m), sums.low[m]);
    totals.add(totals.row(m) + kLanes, sums.high[m]);
  }
}

// Adds x[rows, ks] times a panel of `slivers` slivers to the totals.
inline void multiply_strip(const Operand& x, Interval rows, Interval ks, const float* panel,
                           int64_t slivers, int64_t run_terms, Totals totals) {
  XStrip strip;
  for (int64_t m = 0; m < rows.size() && ks.size() > 0; ++m)
    decode_row(x, rows.begin + m, ks, strip.row(m));
  // The next strip is asked for a little at a time, so that the requests never fill a queue.
  const int64_t rows_per_sliver = ceil_div(rows.size(), slivers);
  for (int64_t sliver = 0, fetched = 0; sliver < slivers; ++sliver, totals.data += kStep) {
    for (; fetched < std::min(rows.size(), (sliver + 1) * rows_per_sliver); ++fetched) {
      prefetch_row(x.values, rows.end + fetched, ks);
    }
    multiply_sliver<kStripRows>(strip, rows.size(), panel + (sliver * sliver_floats(ks.size())),
                                ks.size(), run_terms, totals);
  }
}

inline void multiply_tile(const Problem& problem, Interval rows, Interval cols,
                          const Workspace& workspace, float* memory) {
  const Operand x = loop_operand(problem.x);
  const Operand w = loop_operand(problem.w);
  const Epilogue<kMaxPanelRows> epilogue(problem, cols);
  const int64_t run_terms = w.values.dtype == DType::f32 ? kShortRunTerms : kPanelDepth;
  const int64_t slivers = ceil_div(cols.size(), kStep);
  const int64_t stride = slivers * kStep;
  float* panel = memory;
  float* sums = memory + workspace.panel_floats;

  // K = 0 takes one empty panel, which leaves zeros for the epilogue.
  for (int64_t k = 0; k == 0 || k < problem.k(); k += kPanelDepth) {
    const Interval ks = Interval{.end = problem.k()}.piece(k, kPanelDepth);
    if (ks.size() > 0) pack(w, cols, ks, panel);
    for (int64_t row = rows.begin; row < rows.end; row += kStripRows) {
      const Interval strip_rows = rows.piece(row, kStripRows);
      const Totals totals{.data = sums + (workspace.keeps_sums ? (row - rows.begin) * stride : 0),
                          .stride = stride,
                          .carry_offset = workspace.carry_floats,
                          .started = k > 0};
      multiply_strip(x, strip_rows, ks, panel, slivers, run_terms, totals);
      if (ks.end < problem.k()) continue;
      for (int64_t m = 0; m < strip_rows.size(); ++m) epilogue.write_row(row + m, totals.row(m));
    }
  }
}

inline void multiply(const Problem& problem, Runtime& runtime) {
  const Workload workload = Workload::of(problem);
  const int64_t wanted = workers_for(panel_cycles(problem, workload, kLanes), runtime);
  // The tiles suit the tallest product, and its share of the workers.
  const Tiling tiling = choose_tiling(
      {.rows = workload.tallest, .cols = problem.n()}, {.rows = kStripRows, .cols = kStep},
      largest_tile(problem, wanted), ceil_div(wanted * workload.tallest, workload.rows));
  const Tasks tiles(problem, tiling.tile);
  const int64_t workers = std::min(wanted, tiles.count());
  const Workspace workspace(problem, tiling.tile);
  const int64_t floats = workspace.floats();
  float* scratch = nullptr;
  if (floats > kStackFloats) {
    scratch = static_cast<float*>(runtime.scratch(workers * floats * int64_t{sizeof(float)}));
  }
  tiles.for_each(runtime, workers, [&](int64_t worker, const Task& tile) {
    alignas(kCacheLineBytes) std::array<float, kStackFloats> stack;
    float* memory = scratch != nullptr ? scratch + (worker * floats) : stack.data();
    multiply_tile(tile.product, tile.rows, tile.cols, workspace, memory);
  });
}

}  // namespace mirgemm::cpu::MIRGEMM_ISA::panel
MIRGEMM_TARGET_END
