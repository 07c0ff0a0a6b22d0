// Turns accumulators into y: applies the scales and the bias, and rounds.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "core/operand.h"
#include "core/problem.h"
#include "cpu/simd/primitives.h"
#include "cpu/simd/rows.h"
#include "cpu/simd/target.h"
#include "cpu/simd/vector.h"
#include "cpu/workers.h"

MIRGEMM_TARGET_BEGIN
// Included here, so that its templates are compiled for this instruction set's vectors.
#include "epilogue/scale_bias.h"

namespace mirgemm::cpu::MIRGEMM_ISA {

struct VectorMath {
  static Floats multiply_add(Floats a, Floats b, Floats c) {
    return MIRGEMM_ISA::multiply_add(a, b, c);
  }
};

// For up to kMaxCols neighbouring columns of y, whose scales and biases it decodes once.
template <int64_t kMaxCols>
class Epilogue {
  static_assert(kMaxCols % kStep == 0);

 public:
  Epilogue(const Problem& problem, Interval cols)
      : y_(problem.y),
        y_cols_(problem.n()),
        cols_(cols),
        x_scale_(problem.x.scale.epilogue_part()) {
    const ScaleGrid w_scale = problem.w.scale.epilogue_part();
    for (int64_t col = cols.begin; col < cols.end; ++col) {
      w_factors_[col - cols.begin] = w_scale.at(static_cast<uint32_t>(col), 0);
      biases_[col - cols.begin] = problem.bias.at(col);
    }
  }

  // `acc` is read up to a whole step.
  void write_row(int64_t row, const float* acc) const {
    const Floats x_factor = splat(x_scale_.at(static_cast<uint32_t>(row), 0));
    const int64_t first = (row * y_cols_) + cols_.begin;
    for (int64_t col = 0; col < cols_.size(); col += kStep) {
      const Step values{.low = finish(acc, col, x_factor),
                        .high = finish(acc, col + kLanes, x_factor)};
      write_step(y_, first + col, values, std::min(kStep, cols_.size() - col));
    }
  }

 private:
  [[nodiscard]] Floats finish(const float* acc, int64_t col, Floats x_factor) const {
    return epilogue::ScaleBias::apply<VectorMath>(load<Floats>(acc + col),
                                                  load<Floats>(&w_factors_[col]), x_factor,
                                                  load<Floats>(&biases_[col]));
  }

  Output y_;
  int64_t y_cols_;
  Interval cols_;
  ScaleGrid x_scale_;
  std::array<float, kMaxCols> w_factors_{};
  std::array<float, kMaxCols> biases_{};
};

}  // namespace mirgemm::cpu::MIRGEMM_ISA
MIRGEMM_TARGET_END
