// Private operators through which tests and benchmarks see and steer the planner.
#pragma once

#include "ops/stack.h"

namespace mirgemm::ops {

// Every candidate, as JSON.
void catalogue_op(Stack stack);

// Sets this thread's glob over kernel names, and returns the one before.
void force_kernel_op(Stack stack);

// What fp8_mm would run, and the verdict on every candidate, as JSON.
void plan_fp8_mm_op(Stack stack);

}  // namespace mirgemm::ops
