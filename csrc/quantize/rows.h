// The fast path of quantize, for activations.
#pragma once

#include "core/device.h"
#include "core/quantization.h"
#include "core/runtime.h"

namespace mirgemm::gpu {

// Launches nothing, unless x has aligned rows and each scale is computed from a run of one of them.
bool try_quantize_rows(const QuantizeProblem& problem, const DeviceInfo& device, Runtime& runtime);

}  // namespace mirgemm::gpu
