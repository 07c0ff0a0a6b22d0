// What a translation unit of portable kernels offers to the back end.
#pragma once

#include "cuda/launch.cuh"
#include "portable/params.h"

namespace mirgemm::portable {

// Each family specialises this for its catalogue entries.
template <int kId>
struct Launcher;

template <Family kFamily, Scaling kScaling>
void Unit<kFamily, kScaling>::launch(const Params& params, const Plan& plan,
                                     const Runtime& runtime) {
  gpu::dispatch<Launcher, kFamily, kScaling>(plan.candidate.kernel_id, params, plan, runtime);
}

template <Family kFamily, Scaling kScaling>
int Unit<kFamily, kScaling>::blocks_per_sm(int kernel_id) {
  return gpu::blocks_per_sm<Launcher, kFamily, kScaling>(kernel_id);
}

}  // namespace mirgemm::portable
