// The quantize and dequantize operators.
#pragma once

#include <optional>

#include "core/quantization.h"
#include "ops/stack.h"

namespace mirgemm::ops {

// From checked arguments.
ScaleRule scale_rule(DType dtype, bool pow2, std::optional<double> amax_limit);

void quantize_op(Stack stack);
void quantize_gated_op(Stack stack);  // of silu(gate) * x, on a GPU
void dequantize_op(Stack stack);

}  // namespace mirgemm::ops
