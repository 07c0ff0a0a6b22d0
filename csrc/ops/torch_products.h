// Calls PyTorch's own products on the core's plain views. `like` is any tensor on their device.
#pragma once

#include "core/problem.h"
#include "ops/tensor.h"

namespace mirgemm::ops {

// For e4m3 operands with tensor or row scales, and a bfloat16 y.
void torch_scaled_mm(const Tensor& like, const Problem& problem);

// x, w and y are bfloat16.
void torch_linear(const Tensor& like, const Matrix& x, const Matrix& w, const Bias& bias,
                  const Matrix& y);

void torch_multiply_scales(const Tensor& like, const ScaleGrid& column, int64_t size,
                           const ScaleGrid& single, float* products);

}  // namespace mirgemm::ops
