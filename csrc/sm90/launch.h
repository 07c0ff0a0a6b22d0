// Turns a problem into a Hopper kernel's parameters, and launches it.
#pragma once

#include "config/backend.h"

namespace mirgemm::sm90 {

void launch_gemm(const Problem& problem, const Plan& plan, Runtime& runtime);

}  // namespace mirgemm::sm90
