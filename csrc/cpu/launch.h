// The entry points of the CPU kernels.
#pragma once

#include "config/kernel.h"
#include "core/device.h"
#include "core/problem.h"
#include "core/quantization.h"
#include "core/runtime.h"

namespace mirgemm::cpu {

// The widest instruction set that both this processor and this build have.
CpuIsa best_isa();

void multiply(const Problem& problem, const Kernel& kernel, Runtime& runtime);
void quantize(const QuantizeProblem& problem, CpuIsa isa, Runtime& runtime);
void dequantize(const DequantizeProblem& problem, CpuIsa isa, Runtime& runtime);

}  // namespace mirgemm::cpu
