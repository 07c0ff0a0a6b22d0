// quantize_dual and its fused forms on a GPU, behind a header that needs no CUDA toolkit.
#pragma once

#include "core/device.h"
#include "core/dual_quantization.h"
#include "core/runtime.h"

namespace mirgemm::gpu {

void quantize_dual(const DualQuantizeProblem& problem, const DeviceInfo& device, Runtime& runtime);
void quantize_dual(const SwigluProblem& problem, const DeviceInfo& device, Runtime& runtime);

}  // namespace mirgemm::gpu
