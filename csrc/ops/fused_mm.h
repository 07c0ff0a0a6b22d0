// The fp8_fused_mm and fp8_fused_mm_quantize operators.
#pragma once

#include "ops/stack.h"

namespace mirgemm::ops {

void fp8_fused_mm_op(Stack stack);
void fp8_fused_mm_quantize_op(Stack stack);

}  // namespace mirgemm::ops
