// The fp8_wgrad operator.
#pragma once

#include "ops/stack.h"

namespace mirgemm::ops {

void fp8_wgrad_op(Stack stack);

}  // namespace mirgemm::ops
