// One checked call of fp8_wgrad: for each expert, y[n, k] = sum over t of G[n, t] * X[k, t].
#pragma once

#include <cstdint>

#include "core/expert_span.h"
#include "core/operand.h"

namespace mirgemm {

// e4m3 codes with aligned rows, and their scales. A stride is 0 where a scale does not change.
struct WgradOperand {
  Matrix codes;
  const float* scales = nullptr;
  int64_t row_stride = 0;
  int64_t step_stride = 0;
  int64_t expert_stride = 0;

  [[nodiscard]] MIRGEMM_HD const float* scale_at(uint32_t expert, uint32_t row,
                                                 uint32_t step) const {
    return scales + (expert * expert_stride) + (row * row_stride) + (step * step_stride);
  }
};

struct StepInterval {
  uint32_t begin;
  uint32_t end;
};

// No size is 0. Each expert sums over the K steps of its ExpertSpan.
struct WgradProblem {
  WgradOperand grad;
  WgradOperand x;
  bool has_step_scales = false;
  Routing routing;
  Output y;
  int64_t y_row_stride = 0;  // the experts' matrices follow one another

  [[nodiscard]] MIRGEMM_HD int64_t experts() const {
    return routing.exists() ? routing.experts : 1;
  }
  [[nodiscard]] MIRGEMM_HD int64_t n() const { return grad.codes.rows; }
  [[nodiscard]] MIRGEMM_HD int64_t k() const { return x.codes.rows; }
  [[nodiscard]] MIRGEMM_HD uint32_t columns() const { return static_cast<uint32_t>(x.codes.cols); }

  // `span` is of this expert or an earlier one, and moves on to it. Steps beyond the operands are
  // left out.
  MIRGEMM_HD StepInterval steps_of(uint32_t expert, ExpertSpan& span) const {
    span.advance_to(expert, routing, columns());
    const uint32_t steps = ceil_div(columns(), kStepRows);
    return {.begin = span.step_begin < steps ? span.step_begin : steps,
            .end = span.step_end < steps ? span.step_end : steps};
  }
};

}  // namespace mirgemm
