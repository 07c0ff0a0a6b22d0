// Private operators through which `explain`, tests and benchmarks see and steer the planner.
#pragma once

#include "ops/stack.h"

namespace mirgemm::ops {

// Every candidate, as JSON.
void catalogue_op(Stack stack);

// Sets this thread's glob over kernel names, and returns the one before.
void force_kernel_op(Stack stack);

// What a product would run, and the verdict on every candidate, as JSON.
template <typename Arguments>
void plan_op(Stack stack);

// The fields of a product's mirgemm.Plan, as JSON. The last two arguments are a tensor on the
// device to plan for, or else a target's name.
template <typename Arguments>
void explain_op(Stack stack);

// For refitting the cost model of an H100: see explain/fitting.h.
template <typename Arguments>
void slopes_op(Stack stack);
void cost_constants_op(Stack stack);
void set_cost_constant_op(Stack stack);

// The CUDA version and architectures of this build, as JSON.
void build_info_op(Stack stack);

// The name of the back end that a tensor's device gets.
void back_end_op(Stack stack);

}  // namespace mirgemm::ops
