// One checked call of quantize_dual or of a fused form of it. All follow quantize's rule for e4m3.
#pragma once

#include <array>
#include <cstdint>

#include "core/expert_span.h"
#include "core/quantization.h"

namespace mirgemm {

// What a scale covers, in either result.
enum class Granularity : uint8_t {
  tensor,
  row,    // in the transpose, one expert's part of a row
  group,  // 1 x kStepRows
  block,  // kStepRows x kStepRows
};

// Contiguous matrices of codes, whose rows are padded with zeros, and their scales.
struct DualOutput {
  uint8_t* codes = nullptr;
  int64_t pitch = 0;  // a multiple of kVectorBytes
  float* scales = nullptr;
};

// No size is 0. Both grids of scales lie as x does, so that of the transpose is column-major.
// Scales that cover no value at all become kSmallestScale.
struct DualQuantizeProblem {
  Operand x;  // float; on a GPU, its rows are dense
  int64_t matrices = 1;
  int64_t rows = 0;  // of each, after gathering

  // For one matrix only. Row i is x's row index[i], or zeros if there is no such row.
  const int64_t* index = nullptr;
  int64_t index_stride = 0;
  // For one matrix only. The transpose is laid out by ExpertSpan, and leaves out unrouted rows.
  Routing routing;

  Granularity granularity = Granularity::row;
  const float* given = nullptr;  // the tensor's scale, if it is not to be computed

  // One of them may be unwanted, and then has only a pitch.
  DualOutput as_is;
  DualOutput transposed;

  [[nodiscard]] MIRGEMM_HD int64_t cols() const { return x.values.cols; }
  [[nodiscard]] MIRGEMM_HD int64_t steps() const { return ceil_div(transposed.pitch, kStepRows); }

  // Negative for a row of zeros.
  [[nodiscard]] MIRGEMM_HD int64_t source_row(int64_t row) const {
    if (index == nullptr) return row;
    const int64_t source = index[row * index_stride];
    return source < x.values.rows ? source : -1;
  }
};

// quantize_dual of silu(gate) * up, with each row times its weight. If `grad` has data, it is that
// product's gradient, and those of gate and of up are quantized instead. Each is first rounded to
// the operands' one 16-bit type.
struct SwigluProblem {
  Matrix gate;  // these three have aligned rows
  Matrix up;
  Matrix grad;
  Matrix row_weights;  // [1, rows], or no data

  std::array<DualQuantizeProblem, 2> results;  // whose x gives only their sizes

  // If this is given, both gradients are one result, in which up's starts after the gate's last
  // tile. It takes the gradient of the rows' weights, in one term for each tile: [tiles(), rows].
  float* weight_terms = nullptr;

  // Such a call may want the product itself too, transposed, as its second result.
  [[nodiscard]] MIRGEMM_HD bool recomputes() const {
    return is_merged() && results[1].transposed.codes != nullptr;
  }

  [[nodiscard]] MIRGEMM_HD bool is_merged() const { return weight_terms != nullptr; }
  [[nodiscard]] MIRGEMM_HD int64_t tiles() const { return ceil_div(gate.cols, kStepRows); }
  [[nodiscard]] int result_count() const {
    return (is_merged() ? recomputes() : grad.data != nullptr) ? 2 : 1;
  }

  [[nodiscard]] MIRGEMM_HD float weight_of(int64_t row) const {
    return row_weights.data != nullptr ? row_weights.at(0, row) : 1.0F;
  }
};

}  // namespace mirgemm
