// The portable CUDA back end, for sm_80 and newer.
#pragma once

#include "core/problem.h"
#include "core/runtime.h"
#include "plan/planner.h"

namespace mirgemm::portable {

// Each is a translation unit of its own, or one for each scaling.
template <Scaling kScaling>
void launch_mma(const Problem& problem, const Plan& plan, const Runtime& runtime);
void launch_stream(const Problem& problem, const Plan& plan, const Runtime& runtime);
void launch_fma(const Problem& problem, const Plan& plan, const Runtime& runtime);

template <Scaling kScaling>
int mma_blocks_per_sm(int kernel_id);
int stream_blocks_per_sm(int kernel_id);
int fma_blocks_per_sm(int kernel_id);

}  // namespace mirgemm::portable
