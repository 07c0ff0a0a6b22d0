// The passes of an expert block. Between them, each choice of an expert has a row. No size is 0.
#pragma once

#include <cstdint>

#include "core/choices.h"
#include "core/problem.h"

namespace mirgemm {

inline constexpr int32_t kNoRow = -1;

// Where an expert's gate and up lie among the rows of its first matrix.
enum class GateLayout : uint8_t { halves, interleaved, none };

// Sorts the choices stably by expert, and makes the first product's x from the tokens. Rows past
// the last expert's are left as they are.
struct Dispatch {
  Choices choices;
  Matrix x;          // the tokens: float, with any strides
  Matrix weights{};  // if it has data, [tokens, top_k] floats that multiply the rows

  int32_t* offsets = nullptr;  // each expert's end row
  int32_t* rows = nullptr;     // each choice's row, or kNoRow

  // Aligned rows. They have x's type, unless `scales` has data.
  void* values = nullptr;
  int64_t row_stride = 0;

  // Only where gpu::can_quantize allows: values are then e4m3, by quantize's rule, with a scale for
  // each `block_cols` of a row. The weights join the scales.
  ScaleOutput scales{};
  ScaleRule rule{};
  int32_t block_cols = kWhole;

  // With scales, this may ask for each row's token. Values then have a row for each token instead,
  // and only the scales are sorted.
  int32_t* sources = nullptr;
};

// One of the two products, without a dispatch: each choice's row of y is its expert's w times one
// row of x. Only where gpu::suits_matvec allows.
struct Matvec {
  Choices choices;
  Matrix x;  // aligned 16-bit rows: of each token in the first product, and else of each choice
  ActQuant act_quant = ActQuant::none;
  ScaleRule rule;
  ScaleGrid given_scale;
  Operand w;
  Bias bias;
  void* y = nullptr;  // contiguous, of x's type

  // Of the first product. The second must be the next kernel after it.
  int32_t* rows = nullptr;  // gets each choice's own number, or kNoRow
  Matrix weights{};         // as in Dispatch
  GateLayout gate = GateLayout::none;
  Activation activation = Activation::none;
  Clamp clamp{};

  [[nodiscard]] MIRGEMM_HD bool is_first() const { return rows != nullptr; }
};

// y[token] is the sum of its choices' rows times their weights, in float32 and in the order of the
// choices. Nothing is read for a choice that has no row.
struct Combination {
  Matrix products;  // contiguous and aligned, of y's type
  const int32_t* rows = nullptr;
  Matrix weights{};  // [tokens, top_k] floats; without data, all are 1
  uint32_t tokens = 0;
  uint32_t top_k = 0;
  Output y;

  // False for kNoRow, and for any other that the products lack.
  [[nodiscard]] MIRGEMM_HD bool has_row(int32_t row) const {
    return static_cast<uint32_t>(row) < static_cast<uint32_t>(products.rows);
  }

  [[nodiscard]] MIRGEMM_HD float weight(uint32_t token, uint32_t k) const {
    return weights.data == nullptr ? 1.0F : weights.at(token, k);
  }

  // One element, for those who have no faster way.
  MIRGEMM_HD void sum_into_y(uint32_t token, int64_t col) const {
    float sum = 0;
    for (uint32_t k = 0; k < top_k; ++k) {
      const int32_t row = rows[(token * top_k) + k];
      if (has_row(row)) sum += weight(token, k) * products.at(row, col);
    }
    store_float(y.data, y.dtype, (token * products.cols) + col, sum);
  }
};

}  // namespace mirgemm
