// What one tile costs a Hopper kernel.
#pragma once

#include "cuda/cost.h"

namespace mirgemm::sm90 {

PartTransfer part_transfer(const Kernel& kernel);

// For a plan that has its grid.
gpu::TileCost tile_cost(const Plan& plan, const Problem& problem, const DeviceInfo& device);

}  // namespace mirgemm::sm90
