// One checked call of fp8_mm, as the planner and the kernels see it.
#pragma once

#include <cstdint>

#include "core/operand.h"
#include "core/quantization.h"

namespace mirgemm {

enum class Accum : uint8_t { precise, fast, invariant };

enum class ActQuant : uint8_t { none, token, group, tensor, given };

// The float matrix, with any strides, that an FP8 x has yet to be made from.
struct XSource {
  ActQuant mode = ActQuant::none;
  Matrix values;
  ScaleRule rule;

  bool operator==(const XSource&) const = default;
};

// y[m, n] = sum over k of X[m, k] * W[n, k], plus bias[n].
//
// M and N are positive. K may be 0, and then neither operand has a scale. x is FP8, or float with
// no scale, and always has aligned rows: the operator copies or quantizes it where needed. w is
// the caller's memory, with any strides and alignment.
//
// While `x_source` has a mode, x has sizes and a form of scale, but no data except a given scale.
// Only the planner and the kernels that quantize see such a problem.
struct Problem {
  Operand x;
  XSource x_source;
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

  [[nodiscard]] MIRGEMM_HD bool scales_hold_for(int width) const {
    return x.scale.holds_for(width) && w.scale.holds_for(width);
  }

  bool operator==(const Problem&) const = default;
};

}  // namespace mirgemm
