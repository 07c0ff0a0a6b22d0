// How long each kernel would take one thread, in cycles. The planner ranks the kernels by this, and
// a kernel wakes as many threads as it is worth.
#pragma once

#include <cstdint>

#include "core/device.h"
#include "core/math.h"
#include "core/problem.h"
#include "cpu/workload.h"

namespace mirgemm::cpu {

// The dot kernel takes at most this many rows of x and of w at a time.
inline constexpr int kDotRows = 4;

// Cycles for one vector of an operand.
inline constexpr double kStreamCycles = 1.7;     // decoded in registers
inline constexpr double kBufferCycles = 6;       // decoded through a buffer
inline constexpr double kGatherCycles = 30;      // collected from a strided row
inline constexpr double kPackCycles = 7;         // decoded and transposed into a panel
inline constexpr double kMultiplyCycles = 0.55;  // multiplied by one row of x
// To end a dot product: its ragged last step, and the sum of its lanes.
inline constexpr double kFinishCycles = 15;

constexpr int64_t lanes_of(CpuIsa isa) {
  if (isa == CpuIsa::avx512) return 16;
  return isa == CpuIsa::avx2 ? 8 : 4;
}

// The dot kernel decodes fp8_mm's x beforehand, and reads tiled_mm's where it lies.
inline bool has_dense_rows_for_dot(const Problem& problem) {
  return problem.w.values.col_stride == 1 &&
         (problem.has_fp8_weights() || problem.x.values.col_stride == 1);
}

inline double dot_cycles(const Problem& problem, const Workload& workload, int64_t lanes) {
  const auto m = static_cast<double>(workload.mean_rows());
  const auto vectors = static_cast<double>(ceil_div(problem.k(), lanes));
  double decode = problem.w.scale.holds_for(2 * lanes) ? kStreamCycles : kBufferCycles;
  if (!has_dense_rows_for_dot(problem)) decode = kGatherCycles;
  const auto passes = static_cast<double>(ceil_div(workload.mean_rows(), kDotRows));
  const double each_col =
      (vectors * ((decode * passes) + (kMultiplyCycles * m))) + (kFinishCycles * m);
  const double decode_x =
      problem.has_fp8_weights() ? vectors * kBufferCycles * static_cast<double>(workload.rows) : 0;
  const int64_t cols = workload.products * round_up(problem.n(), kDotRows);
  return (static_cast<double>(cols) * each_col) + decode_x;
}

inline double panel_cycles(const Problem& problem, const Workload& workload, int64_t lanes) {
  const Matrix& w = problem.w.values;
  const double pack = kPackCycles + (w.col_stride == 1 || w.row_stride == 1 ? 0 : kGatherCycles);
  // The extra column stands for the epilogue.
  const double vectors = static_cast<double>(problem.k() + 1) / static_cast<double>(lanes);
  const int64_t cols = workload.products * round_up(problem.n(), 2 * lanes);
  return static_cast<double>(cols) * vectors *
         (pack + (kMultiplyCycles * static_cast<double>(workload.mean_rows())));
}

}  // namespace mirgemm::cpu
