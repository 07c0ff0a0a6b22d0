// One checked call of quantize or dequantize, and the rule that every back end follows bit for bit.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "core/operand.h"
#include "core/routing.h"

namespace mirgemm {

inline constexpr float kSmallestScale = 0x1p-126F;

struct ScaleRule {
  DType dtype = DType::e4m3;
  bool pow2 = false;
  float amax_limit = INFINITY;

  // `amax` is the largest finite magnitude in a group.
  [[nodiscard]] MIRGEMM_HD float scale(float amax) const {
    const float exact = fmaxf(fminf(amax, amax_limit) / fp8_max(dtype), kSmallestScale);
    return pow2 ? float_from_bits((bits_of(exact) + 0x7FFFFF) & kInfinityBits) : exact;
  }

  bool operator==(const ScaleRule&) const = default;
};

// Turns an infinity into NaN and keeps all else, the sign of zero too. Afterwards fmaxf skips
// just the values that amax must skip, and encoding gives kFp8Nan for just those.
MIRGEMM_HD float infinity_to_nan(float value) { return (value * 0.0F) + value; }

// How a stack of matrices, laid end to end as `rows` x `cols`, is cut into groups that share a
// scale. Blocks start afresh at each matrix. All sizes are positive, and no block is larger than
// one matrix.
struct Groups {
  int32_t rows = 0;
  int32_t cols = 0;
  int32_t matrix_rows = 0;
  int32_t block_rows = 0;
  int32_t block_cols = 0;

  [[nodiscard]] MIRGEMM_HD constexpr int32_t grid_rows_per_matrix() const {
    return ceil_div(matrix_rows, block_rows);
  }
  [[nodiscard]] MIRGEMM_HD constexpr int32_t grid_rows() const {
    return rows / matrix_rows * grid_rows_per_matrix();
  }
  [[nodiscard]] MIRGEMM_HD constexpr int32_t grid_cols() const {
    return ceil_div(cols, block_cols);
  }
  [[nodiscard]] MIRGEMM_HD constexpr int64_t count() const {
    return int64_t{grid_rows()} * grid_cols();
  }

  [[nodiscard]] MIRGEMM_HD constexpr int32_t grid_row_of(int32_t row) const {
    if (block_rows == 1) return row;
    return (row / matrix_rows * grid_rows_per_matrix()) + (row % matrix_rows / block_rows);
  }

  struct Span {
    int32_t first;
    int32_t size;
  };

  [[nodiscard]] MIRGEMM_HD constexpr Span rows_of(int32_t grid_row) const {
    if (block_rows == 1) return {.first = grid_row, .size = 1};
    const int32_t within = grid_row % grid_rows_per_matrix() * block_rows;
    const int32_t left = matrix_rows - within;
    return {.first = (grid_row / grid_rows_per_matrix() * matrix_rows) + within,
            .size = left < block_rows ? left : block_rows};
  }

  [[nodiscard]] MIRGEMM_HD constexpr Span cols_of(int32_t grid_col) const {
    const int32_t left = cols - (grid_col * block_cols);
    return {.first = grid_col * block_cols, .size = left < block_cols ? left : block_cols};
  }
};

// The blocks of a single matrix's scale.
constexpr Groups groups_of(const Operand& operand) {
  const auto rows = static_cast<int32_t>(operand.values.rows);
  const auto cols = static_cast<int32_t>(operand.values.cols);
  return {.rows = rows,
          .cols = cols,
          .matrix_rows = rows,
          .block_rows = std::min(operand.scale.block_rows, rows),
          .block_cols = std::min(operand.scale.block_cols, cols)};
}

// Where computed scales go: one float for each group.
struct ScaleOutput {
  float* data = nullptr;
  int64_t row_stride = 0;

  [[nodiscard]] MIRGEMM_HD float& at_block(int64_t grid_row, int64_t grid_col) const {
    return data[(grid_row * row_stride) + grid_col];
  }

  bool operator==(const ScaleOutput&) const = default;
};

// q = encode_fp8(infinity_to_nan(x) * (1 / scale)). x is float, not empty, with any strides.
// Either `given` has data and is read with at_block(), or `computed` has and is written.
//
// With a routing, x is one group, or no group has more than one row. Rows past the last expert's
// then stay out of amax, and what they get in q and as scales does not matter. If `given` has an
// expert_stride, each row takes its expert's scale.
struct QuantizeProblem {
  Matrix x;
  Groups groups;
  ScaleRule rule;
  ScaleGrid given;
  ScaleOutput computed;
  uint8_t* q = nullptr;      // aligned
  int64_t q_row_stride = 0;  // x's columns, or a multiple of 16
  Routing routing{};
  int64_t computed_col_stride = 1;

  [[nodiscard]] MIRGEMM_HD float& computed_at(int64_t grid_row, int64_t grid_col) const {
    return computed.at_block(grid_row, grid_col * computed_col_stride);
  }
};

// y = q * scale in float32, then rounded to y's type. q is FP8, not empty, with any strides, and
// `scale` is read with at_block().
struct DequantizeProblem {
  Matrix q;
  Groups groups;
  ScaleGrid scale;
  Output y;
};

}  // namespace mirgemm
