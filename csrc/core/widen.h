// An FP8 operand as bfloat16, for a product that takes no FP8.
#pragma once

#include <cstdint>

#include "core/quantization.h"

namespace mirgemm {

inline int64_t wide_bytes(const Matrix& values) {
  return values.rows * values.cols * bytes_of(DType::bf16);
}

// How to write its scaled values to `memory`, without padding.
inline DequantizeProblem widening(const Operand& operand, void* memory) {
  return {.q = operand.values,
          .groups = groups_of(operand),
          .scale = operand.scale,
          .y = {.data = memory, .dtype = DType::bf16}};
}

inline Matrix result_of(const DequantizeProblem& problem) {
  return Matrix::dense(problem.y.data, problem.y.dtype, problem.q.rows, problem.q.cols);
}

}  // namespace mirgemm
