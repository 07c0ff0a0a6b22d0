// Where an expert's rows lie once they are transposed, for a product that sums over them.
//
// Each expert starts on a K step of its own, and zeros fill its last one. So TMA can load every
// step whole, and neither a block of scales nor a NaN is shared between two experts.
#pragma once

#include <cstdint>

#include "core/math.h"
#include "core/routing.h"

namespace mirgemm {

inline constexpr int kStepRows = 128;

// Enough K steps for any routing of these rows.
constexpr int64_t most_steps(int64_t rows, int64_t experts) {
  return (rows + (experts * (kStepRows - 1))) / kStepRows;
}

// Goes through the experts in order. After the last comes one more span, with all other rows, which
// is the only one if there is no routing.
struct ExpertSpan {
  uint32_t passed = 0;  // spans, with this one
  uint32_t row_begin = 0;
  uint32_t row_end = 0;
  uint32_t step_begin = 0;
  uint32_t step_end = 0;

  MIRGEMM_HD void advance(const Routing& routing, uint32_t rows) {
    const int64_t offset = passed < routing.experts ? routing.offset(passed) : rows;
    ++passed;
    row_begin = row_end;
    if (offset > row_end) row_end = offset < rows ? static_cast<uint32_t>(offset) : rows;
    step_begin = step_end;
    step_end += (row_end - row_begin + kStepRows - 1) / kStepRows;
  }

  // To this expert or a later one.
  MIRGEMM_HD void advance_to(uint32_t expert, const Routing& routing, uint32_t rows) {
    while (passed <= expert) advance(routing, rows);
  }
};

}  // namespace mirgemm
