// One checked call of fp8_mm, as the planner and the kernels see it.
#pragma once

#include <cstdint>

#include "core/operand.h"

namespace mirgemm {

enum class Accum : uint8_t { precise, fast, invariant };

// y[m, n] = sum over k of X[m, k] * W[n, k], plus bias[n].
//
// M and N are positive. K may be 0, and then neither operand has a scale. x is FP8, or float with
// no scale, and always has aligned rows: the operator copies or quantizes it where needed. w is
// the caller's memory, with any strides and alignment.
struct Problem {
  Operand x;
  Operand w;
  Bias bias;
  Output y;
  Accum accum = Accum::precise;

  [[nodiscard]] MIRGEMM_HD int64_t m() const { return x.values.rows; }
  [[nodiscard]] MIRGEMM_HD int64_t n() const { return w.values.rows; }
  [[nodiscard]] MIRGEMM_HD int64_t k() const { return w.values.cols; }

  [[nodiscard]] MIRGEMM_HD bool scales_vary_along_k() const {
    return x.scale.varies_along_k() || w.scale.varies_along_k();
  }

  // No scale changes within an aligned run of `width` columns.
  [[nodiscard]] MIRGEMM_HD bool scales_hold_for(int width) const {
    return (!x.scale.varies_along_k() || x.scale.block_cols % width == 0) &&
           (!w.scale.varies_along_k() || w.scale.block_cols % width == 0);
  }
};

}  // namespace mirgemm
