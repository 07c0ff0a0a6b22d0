// The passes that open and close an expert block, on a CPU.
#pragma once

#include "core/experts.h"
#include "core/runtime.h"

namespace mirgemm::cpu {

// For a dispatch without scales.
void dispatch(const Dispatch& dispatch, const Runtime& runtime);

void combine(const Combination& combination, const Runtime& runtime);

}  // namespace mirgemm::cpu
