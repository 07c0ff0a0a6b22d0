// The fp8_experts operator.
#pragma once

#include "ops/stack.h"

namespace mirgemm::ops {

void fp8_experts_op(Stack stack);

}  // namespace mirgemm::ops
