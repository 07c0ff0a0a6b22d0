// The norm_quantize and gated_quantize operators.
#pragma once

#include "ops/stack.h"

namespace mirgemm::ops {

void norm_quantize_op(Stack stack);
void gated_quantize_op(Stack stack);

}  // namespace mirgemm::ops
