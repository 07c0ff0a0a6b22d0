// How many blocks of a GPU kernel run at once.
#pragma once

#include <cstdint>

#include "config/backend.h"

namespace mirgemm::explain {

// What the CUDA runtime would answer on an H100, for planning without one.
int h100_blocks_per_sm(const Candidate& candidate);

// How many of the plan's cluster tiles the device works on at a time.
int64_t wave_tiles(const Plan& plan, const DeviceInfo& device, int blocks_per_sm);

}  // namespace mirgemm::explain
