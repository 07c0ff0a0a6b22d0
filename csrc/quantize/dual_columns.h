// quantize_dual where only the transpose is wanted, with a scale for each of its rows. That is how
// a weight goes into a backward pass.
#pragma once

#include "core/device.h"
#include "core/dual_quantization.h"
#include "core/runtime.h"

namespace mirgemm::gpu {

inline bool has_only_column_scales(const DualQuantizeProblem& problem) {
  return problem.granularity == Granularity::row && problem.as_is.codes == nullptr &&
         !problem.routing.exists() && problem.index == nullptr;
}

void quantize_columns(const DualQuantizeProblem& problem, const DeviceInfo& device,
                      Runtime& runtime);

}  // namespace mirgemm::gpu
