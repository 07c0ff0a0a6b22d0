// The length of a call on a GPU, from what its back end says about one tile.
#pragma once

#include "config/backend.h"

namespace mirgemm::gpu {

// All times are in cycles of an H100's SM, at 1.755 GHz.
struct TileCost {
  double launch_cycles = 0;
  double prologue_cycles = 0;       // that each block works before its first K step
  double step_cycles = 0;           // of one K step
  double epilogue_cycles = 0;       // of one tile
  double fixup_cycles = 0;          // to add up the parts of a stream-K tile
  double between_waves_cycles = 0;  // from the last K step of a tile to the first of the next
  double prefetched_cycles = 0;     // of memory's time, that pass during the kernel before
  int64_t wave_tiles = 0;           // that the device works on at a time
};

// Fills in the plan's cycles and load.
void estimate(Plan& plan, const TileCost& cost, const Problem& problem, const DeviceInfo& device);

}  // namespace mirgemm::gpu
