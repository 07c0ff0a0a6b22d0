// How many blocks of a GPU kernel run at once.
#pragma once

#include <cstdint>

#include "config/backend.h"

namespace mirgemm::explain {

// What the CUDA runtime would answer, for planning without the GPU. Every supported one has as many
// registers as an H100, and those or shared memory run out before threads do.
int likely_blocks_per_sm(const Candidate& candidate, const DeviceInfo& device);

// How many of the plan's cluster tiles the device works on at a time.
int64_t wave_tiles(const Plan& plan, const DeviceInfo& device, int blocks_per_sm);

}  // namespace mirgemm::explain
