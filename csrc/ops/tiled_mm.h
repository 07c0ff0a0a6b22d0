// The tiled_mm operator.
#pragma once

#include "core/problem.h"
#include "explain/copies.h"
#include "ops/call.h"
#include "ops/tiled_mm_arguments.h"

namespace mirgemm::ops {

// Which of a and b a checked call copies, and why. Neither is copied more than once.
explain::Copies needed_copies(const TiledMmArguments& args, const DeviceInfo& device);

// The product for checked arguments with a result that is not empty, lacking only its address.
// Where an operand must be copied first, this starts that work.
Problem prepare_product(Call& call, const TiledMmArguments& args);

void tiled_mm_op(Stack stack);

}  // namespace mirgemm::ops
