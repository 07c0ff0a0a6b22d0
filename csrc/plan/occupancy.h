// How many blocks of a GPU kernel run at once.
#pragma once

#include <cstdint>

#include "plan/planner.h"

namespace mirgemm::plan {

int threads(const Kernel& kernel);

// What the CUDA runtime would answer on an H100, for planning without one.
int h100_blocks_per_sm(const Kernel& kernel);

// How many of the plan's cluster tiles the device works on at a time.
int64_t wave_tiles(const Plan& plan, const DeviceInfo& device, int blocks_per_sm);

}  // namespace mirgemm::plan
