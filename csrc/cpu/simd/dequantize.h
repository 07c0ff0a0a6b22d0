// dequantize: q x scale in float32, rounded to y's type.
#pragma once

#include <cstdint>

#include "core/operand.h"
#include "core/quantization.h"
#include "core/runtime.h"
#include "cpu/simd/rows.h"
#include "cpu/simd/target.h"
#include "cpu/simd/vector.h"
#include "cpu/slices.h"

MIRGEMM_TARGET_BEGIN
namespace mirgemm::cpu::MIRGEMM_ISA {

// The slice lies in one row, which is its grid_row.
inline void dequantize_slice(const DequantizeProblem& problem, const Slice& slice) {
  const float factor =
      problem.scale.at_block(problem.groups.grid_row_of(slice.grid_row), slice.grid_col);
  const Output y = problem.y;
  const Slice::Run run = slice.first_run();
  if (run.left == 0) return;
  const int64_t first = (run.row * problem.q.cols) + run.cols.begin;
  read_steps(problem.q, run.row, run.cols, [=](int64_t offset, const Step& step, int64_t count) {
    write_step(y, first + offset, times(step, factor), count);
  });
}

inline void dequantize(const DequantizeProblem& problem, Runtime& runtime) {
  // No element depends on another, so tall groups are cut into rows and memory is swept in order.
  Groups flat = problem.groups;
  flat.block_rows = 1;
  Slices(flat, runtime).for_each([&](const Slice& slice) { dequantize_slice(problem, slice); });
}

}  // namespace mirgemm::cpu::MIRGEMM_ISA
MIRGEMM_TARGET_END
