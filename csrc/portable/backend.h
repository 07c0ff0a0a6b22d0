// The portable CUDA back end, for sm_80 and newer.
#pragma once

#include "core/problem.h"
#include "core/runtime.h"
#include "plan/planner.h"

namespace mirgemm::portable {

void multiply(const Problem& problem, const Plan& plan, const Runtime& runtime);
int blocks_per_sm(int kernel_id);

}  // namespace mirgemm::portable
