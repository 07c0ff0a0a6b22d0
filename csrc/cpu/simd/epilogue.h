// Turns sums into y: the scales that do not vary along K, then the bias, then the one rounding.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/operand.h"
#include "core/problem.h"
#include "cpu/simd/primitives.h"
#include "cpu/simd/rows.h"
#include "cpu/simd/target.h"
#include "cpu/simd/vector.h"
#include "cpu/workers.h"

MIRGEMM_TARGET_BEGIN
namespace mirgemm::cpu::MIRGEMM_ISA {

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

  // `sums` is read up to a whole step.
  void write_row(int64_t row, const float* sums) const {
    const Floats x_factor = splat(x_scale_.at(static_cast<uint32_t>(row), 0));
    const int64_t first = (row * y_cols_) + cols_.begin;
    for (int64_t col = 0; col < cols_.size(); col += kStep) {
      const Step values{.low = finish(sums, col, x_factor),
                        .high = finish(sums, col + kLanes, x_factor)};
      write_step(y_, first + col, values, std::min(kStep, cols_.size() - col));
    }
  }

 private:
  // The factors are applied one by one, as their product may underflow where y does not.
  [[nodiscard]] Floats finish(const float* sums, int64_t col, Floats x_factor) const {
    const Floats scaled = load<Floats>(sums + col) * load<Floats>(&w_factors_[col]);
    return multiply_add(scaled, x_factor, load<Floats>(&biases_[col]));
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
