// The fp8_multi_mm operator.
#pragma once

#include "ops/stack.h"

namespace mirgemm::ops {

void fp8_multi_mm_op(Stack stack);

}  // namespace mirgemm::ops
