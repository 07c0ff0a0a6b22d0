// quantize and dequantize on a GPU, behind a header that needs no CUDA toolkit.
#pragma once

#include <span>

#include "core/device.h"
#include "core/quantization.h"
#include "core/runtime.h"

namespace mirgemm::gpu {

void quantize(const QuantizeProblem& problem, const DeviceInfo& device, Runtime& runtime);
void dequantize(std::span<const DequantizeProblem> problems, const DeviceInfo& device,
                Runtime& runtime);

}  // namespace mirgemm::gpu
