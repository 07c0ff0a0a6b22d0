// The gradient of experts' weights on any GPU, behind a header that needs no CUDA toolkit.
#pragma once

#include "core/runtime.h"
#include "core/wgrad.h"

namespace mirgemm::portable {

void wgrad(const WgradProblem& problem, Runtime& runtime);

}  // namespace mirgemm::portable
