// The passes before and after a product, on a CPU.
#pragma once

#include "core/fused.h"
#include "core/runtime.h"

namespace mirgemm::cpu {

void evaluate(const Gating& gating, const Output& y, const Runtime& runtime);

// `y` is float32.
void evaluate(const Normalization& normalization, const Output& y, const Runtime& runtime);

}  // namespace mirgemm::cpu
