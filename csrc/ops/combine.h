// The _combine operator: an expert block's last step, for a block that is being trained.
#pragma once

#include "ops/stack.h"

namespace mirgemm::ops {

void combine_op(Stack stack);

}  // namespace mirgemm::ops
