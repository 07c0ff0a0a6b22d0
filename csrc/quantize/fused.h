// The passes before and after a product on a GPU, behind a header that needs no CUDA toolkit.
#pragma once

#include "core/device.h"
#include "core/fused.h"
#include "core/runtime.h"

namespace mirgemm::gpu {

// For any operands.
void evaluate(const Gating& gating, const Output& y, const DeviceInfo& device, Runtime& runtime);
void evaluate(const Normalization& normalization, const Output& y, const DeviceInfo& device,
              Runtime& runtime);

// Evaluates and quantizes in one launch. If no kernel takes the operands, it returns false.
bool try_quantize(const Gating& gating, const Fp8Output& out, const DeviceInfo& device,
                  Runtime& runtime);
bool try_quantize(const Normalization& normalization, const Fp8Output& out,
                  const DeviceInfo& device, Runtime& runtime);

}  // namespace mirgemm::gpu
