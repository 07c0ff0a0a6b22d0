// The quantize_dual operator, and its forms that are fused with SwiGLU and with its gradient.
#pragma once

#include "ops/stack.h"

namespace mirgemm::ops {

void quantize_dual_op(Stack stack);
void swiglu_quantize_dual_op(Stack stack);
void swiglu_grad_quantize_dual_op(Stack stack);
void merged_swiglu_grad_quantize_dual_op(Stack stack);

}  // namespace mirgemm::ops
