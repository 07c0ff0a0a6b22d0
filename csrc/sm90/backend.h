// The Hopper back end.
#pragma once

#include "core/problem.h"
#include "core/runtime.h"
#include "plan/planner.h"

namespace mirgemm::sm90 {

void multiply(const Problem& problem, const Plan& plan, Runtime& runtime);
int blocks_per_sm(int kernel_id);

}  // namespace mirgemm::sm90
