// An FP8 operand as bfloat16, for a product that takes no FP8.
#pragma once

#include <cstdint>

#include "core/quantization.h"
#include "core/runtime.h"

namespace mirgemm {

inline int64_t wide_bytes(const Matrix& values) {
  return values.rows * values.cols * bytes_of(DType::bf16);
}

// Writes its scaled values to `memory`, without padding.
inline Operand widen(const Operand& operand, void* memory, Runtime& runtime) {
  runtime.run({.q = operand.values,
               .groups = groups_of(operand),
               .scale = operand.scale,
               .y = {.data = memory, .dtype = DType::bf16}});
  return {.values = Matrix::dense(memory, DType::bf16, operand.values.rows, operand.values.cols)};
}

}  // namespace mirgemm
