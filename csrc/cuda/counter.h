// A counter in device memory, for the blocks of the next kernel to share.
#pragma once

#include <cstdint>

#include "core/runtime.h"

namespace mirgemm::gpu {

// It is 0 once earlier kernels have ended. For Hopper only.
uint32_t* new_counter(Runtime& runtime);

}  // namespace mirgemm::gpu
