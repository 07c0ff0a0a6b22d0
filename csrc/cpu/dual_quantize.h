// quantize_dual and its fused forms on a CPU.
#pragma once

#include "core/device.h"
#include "core/dual_quantization.h"
#include "core/runtime.h"

namespace mirgemm::cpu {

void quantize_dual(const DualQuantizeProblem& problem, CpuIsa isa, Runtime& runtime);
void quantize_dual(const SwigluProblem& problem, CpuIsa isa, Runtime& runtime);

}  // namespace mirgemm::cpu
